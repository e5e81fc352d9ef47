"""The report in headless Chromium, served from loopback so that any request that it makes is recorded."""

import contextlib
import http.server
import json
import os
import shutil
import subprocess
import threading
from typing import NamedTuple

import pytest

import veilsum
from tests import studies
from tests.conftest import skip_outside_ci
from veilsum import report

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--enable-logging=stderr",
    "--window-size=900,4000",
    "--dump-dom",
]
if hasattr(os, "geteuid") and os.geteuid() == 0:
    CHROMIUM_FLAGS.append("--no-sandbox")

SCRIPT_MARKUP = "<script>document.title='ran'</script>"
IMAGE_MARKUP = '"><img src="/seen">'


class RenderedPage(NamedTuple):
    dom: str
    console_lines: list[str]
    requested_paths: list[str]
    screenshot: bytes


@pytest.fixture(scope="module")
def report_html(tmp_path_factory):
    columns = f"kind = {{ values = {json.dumps(['治疗', SCRIPT_MARKUP, IMAGE_MARKUP, '=1+1'])} }}"
    path = studies.write_study(tmp_path_factory.mktemp("browser"), columns=columns)
    sql = "SELECT kind, COUNT(*) AS n FROM data GROUP BY kind"
    veilsum.Study.load(path).query(sql, 1, name=f"</title>{SCRIPT_MARKUP}", why=IMAGE_MARKUP)
    return report.build(path, purpose=SCRIPT_MARKUP).html()


@contextlib.contextmanager
def serve_html(content):
    """Yield the URL of a loopback server that returns `content`, and the list of paths requested from it."""
    requested_paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(content.encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", requested_paths
        finally:
            server.shutdown()


def render_in_chromium(directory, content):
    if not (chromium := shutil.which("chromium")):
        skip_outside_ci("needs chromium on PATH")
    directory.mkdir()
    screenshot_path = directory / "screenshot.png"
    output_flags = [f"--user-data-dir={directory}/profile", f"--screenshot={screenshot_path}"]
    with serve_html(content) as (url, requested_paths):
        command = [chromium, *CHROMIUM_FLAGS, *output_flags, url]
        process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True)
    console_lines = [line for line in process.stderr.splitlines() if "CONSOLE" in line]
    return RenderedPage(process.stdout, console_lines, requested_paths, screenshot_path.read_bytes())


def test_page_makes_no_request_escapes_markup_and_renders_chinese(report_html, tmp_path):
    page = render_in_chromium(tmp_path / "original", report_html)
    assert page.requested_paths == ["/"]
    assert page.console_lines == []  # A request that the Content-Security-Policy blocked would be logged.
    assert "<title>t: privacy report</title>" in page.dom
    assert "<script" not in page.dom
    assert "<img" not in page.dom
    assert "<td>&lt;script&gt;document.title='ran'&lt;/script&gt;</td>" in page.dom
    assert all(text in page.dom for text in (">治疗</td>", ">治疗</text>", ">=1+1</td>"))
    if not (shutil.which("fc-list") and subprocess.check_output(["fc-list", ":lang=zh"])):
        skip_outside_ci("needs a Chinese font")
    # Without a font, both labels would be drawn as the same two boxes. Only the plot's label changes.
    relabeled_html = report_html.replace(">治疗</text>", ">对照</text>")
    assert render_in_chromium(tmp_path / "relabeled", relabeled_html).screenshot != page.screenshot


def test_content_security_policy_blocks_unescaped_markup(report_html, tmp_path):
    unescaped_html = report_html.replace("</body>", f"{SCRIPT_MARKUP}{IMAGE_MARKUP}</body>")
    page = render_in_chromium(tmp_path / "unescaped", unescaped_html)
    assert page.requested_paths == ["/"]
    assert "<title>t: privacy report</title>" in page.dom
    assert len(page.console_lines) >= 2
