"""A task for the OpenAI Agents SDK whose second tool call needs the result of its first."""

import agents
import openai


async def ask_for_balance(url, model, streamed):
    """The agent's answer, and the calls that it made."""
    calls = []

    @agents.function_tool
    def find_account(name: str) -> str:
        """Gives the account number of a customer."""
        calls.append(("find_account", name))
        return "K-7291" if name == "Ada" else "No such customer."

    @agents.function_tool
    def get_balance(account: str) -> str:
        """Gives the balance of an account number."""
        calls.append(("get_balance", account))
        return "4816" if account == "K-7291" else "No such account. Use find_account first."

    agents.set_tracing_disabled(True)  # or it sends traces to OpenAI
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http
    ) as client:
        agent = agents.Agent(
            name="Teller",
            instructions="/no_think Call one tool at a time: find_account, then get_balance. Then answer.",
            model=agents.OpenAIResponsesModel(model, client),
            model_settings=agents.ModelSettings(temperature=0, max_tokens=120),
            tools=[find_account, get_balance],
        )
        task = "What is the balance of the customer Ada?"
        if not streamed:
            return (await agents.Runner.run(agent, task, max_turns=6)).final_output, calls
        result = agents.Runner.run_streamed(agent, task, max_turns=6)
        async for _ in result.stream_events():
            pass
        return result.final_output, calls
