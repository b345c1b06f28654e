"""The token rate of `apprentice serve` with 64 clients, beside that with one."""

import argparse
import asyncio
import random
import time

from common import serving
from openai import AsyncOpenAI

TOPICS = """rivers bread chess volcanoes bees trains glass tides maps coffee owls bridges
clocks salt deserts violins""".split()


async def rate(client, model, clients, requests_each):
    """No two prompts are alike, and replies are sampled, so clients share only the template."""

    async def one_client():
        tokens = 0
        for _ in range(requests_each):
            first, second = random.sample(TOPICS, 2)
            prompt = (
                f"Request {random.randrange(10**6)}: write a long story of {first} and {second}."
            )
            reply = await client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": prompt}],
                max_tokens=128,
                temperature=1,
            )
            tokens += reply.usage.completion_tokens
        return tokens

    started = time.perf_counter()
    tokens = sum(await asyncio.gather(*(one_client() for _ in range(clients))))
    return tokens / (time.perf_counter() - started)


async def compare(url):
    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        model = (await client.models.list()).data[0].id
        await rate(client, model, 2, 1)
        one, many = await rate(client, model, 1, 4), await rate(client, model, 64, 2)
    print(f"Tokens a second: {one:.1f} for one client, {many:.1f} for 64: {many / one:.1f} times.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A run folder.")
    with serving(parser.parse_args().run, "--no-record") as url:
        random.seed(0)
        asyncio.run(compare(url))
