"""The example server, with a real model, gives the same text when its worker is killed."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys

import aiohttp
import pytest

from support.pages import ROOT

PROMPTS = ["The capital of France is", "One, two,", "It was a dark and stormy night, and"]
TOKENS = 24


async def complete(port, prompt, on_third_token=None):
    body, tokens = {"prompt": prompt, "tokens": TOKENS}, []
    async with aiohttp.request("POST", f"http://127.0.0.1:{port}", json=body) as response:
        async for line in response.content:
            tokens.append(json.loads(line))
            if len(tokens) == 3 and on_third_token:
                on_third_token()
    return tokens


@pytest.mark.timeout(600)
def test_it_goes_on_when_a_worker_is_killed():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, ROOT / "examples/text_server.py", f"--port={port}", "--workers=1"]

    async def main(pid):
        alone = [await complete(port, prompt) for prompt in PROMPTS]
        first = complete(port, PROMPTS[0], lambda: os.kill(pid, signal.SIGKILL))
        together = await asyncio.gather(first, *(complete(port, it) for it in PROMPTS[1:]))
        assert together == alone and {*map(len, alone)} == {TOKENS}

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            pid = next(int(line.split()[1]) for line in server.stdout if "is ready" in line)
            asyncio.run(main(pid))
        finally:
            server.terminate()
        assert f"worker {pid} died" in server.stdout.read()
