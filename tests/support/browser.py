"""Headless Chromium on the files of a folder. Its WebGPU is Dawn, on the software adapter SwiftShader."""

import json
import shutil
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-gpu-watchdog"]
_SCRIPT = """async (text) => {{
    const given = JSON.parse(text);
    const failure = (work) => work().then(() => null, (error) => `${{error.name}}: ${{error.message}}`);
    const plain = (_, x) => (typeof x === "bigint" ? Number(x) : ArrayBuffer.isView(x) ? [...x] : x);
    return JSON.stringify(await (async () => {{ {script} }})(), plain);
}}"""


@contextmanager
def opened(folder, webgpu=True):
    """A page that shows the folder."""
    if not BROWSER:
        pytest.skip("needs Chromium")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        flags = [*QUIET, *(_WEBGPU if webgpu else ["--disable-gpu"])]
        try:
            with (
                sync_playwright() as tool,
                closing(tool.chromium.launch(executable_path=BROWSER, args=flags)) as browser,
            ):
                page = browser.new_page()
                page.set_default_timeout(300_000)
                page.goto(f"http://127.0.0.1:{server.server_port}/")
                yield page
        finally:
            server.shutdown()


def evaluate(page, script, given=None):
    """What the body of an async function returns. It sees `given`, and `failure(work)`, which gives an error's text."""
    return json.loads(page.evaluate(_SCRIPT.format(script=script), json.dumps(given)))


def feed(array):
    return {"data": array.ravel().tolist(), "shape": array.shape}


def as_array(output, dtype=np.float32):
    return np.array(output["data"], dtype).reshape(output["shape"])
