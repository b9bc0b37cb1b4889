"""A real browser that reaches nothing but loopback."""

import os

from selenium import webdriver

from tests.support.server import program


def chromium(profile, monkeypatch):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    quiet = (
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "disable-quic",
        "no-first-run",
    )
    for flag in ("headless", "disable-gpu", "no-proxy-server", f"user-data-dir={profile}", *quiet):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
