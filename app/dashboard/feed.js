// A Feed polls one JSON route. Each feed has its own request, so a route that hangs does not delay the others.

const REFRESH_MS = 2000;
const STALE_MS = 5000;
const GIVE_UP_MS = 25000; // This exceeds the server's own timeout, so that the server's error message arrives.

class Feed {
  constructor(route, changed) {
    this.changed = changed;
    this.follow(route);
  }

  // Switches to another route, and drops the old route's answer and pending request.
  follow(route) {
    this.request?.abort();
    this.route = route;
    this.request = this.answer = this.error = null;
    this.askedAt = -Infinity;
    this.heardAt = Date.now();
  }

  get age() {
    return Date.now() - this.heardAt;
  }

  get stale() {
    return Boolean(this.error) || this.age >= STALE_MS;
  }

  poll() {
    const waited = Math.abs(Date.now() - this.askedAt); // the clock may have been set back
    // Only a pending request counts as an error, since figures also go stale while the tab is hidden.
    if (this.request && this.stale && waited >= REFRESH_MS) this.error = "is not answering.";
    if (waited >= (this.request ? GIVE_UP_MS : REFRESH_MS)) this.ask();
  }

  async ask() {
    this.request?.abort();
    const request = (this.request = new AbortController());
    this.askedAt = Date.now();
    const { answer, error } = await read(this.route, request.signal);
    if (request.signal.aborted) return;
    this.request = null;
    this.error = error;
    if (answer) [this.answer, this.heardAt] = [answer, Date.now()];
    this.changed();
  }
}

async function read(route, signal) {
  // The URL is relative to the page, without any password in the page's address, which fetch would refuse.
  const url = new URL(route, location.origin + location.pathname);
  const response = await fetch(url, { signal, cache: "no-store" }).catch(() => null);
  if (!response) return { error: "cannot be reached." };
  if (response.status === 401) return { error: "refused the API key. Reload the page to give it again." };
  const body = await response.json().catch(() => null);
  if (!response.ok) return { error: `answered ${response.status}. ${body?.error?.message ?? ""}` };
  return body ? { answer: body } : { error: "did not answer with JSON." };
}
