"""The console of a running site, over HTTP and in Chromium. Its analyst wrote markup wherever text is allowed."""

import contextlib
import csv
import json
import re
import stat

import httpx
import pytest

from tests import deployments, studies
from tests.console.browser import open_browser
from tests.deployments import LocalDeployment, wait_until
from tests.report.test_browser import IMAGE_MARKUP, SCRIPT_MARKUP

PAGES = ("", "budget", "results", "results/1", "data", "audit", "health")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    columns = (
        f'{studies.COLUMNS}\ntag = {{ source = "kind", values = {json.dumps(["a", "b", SCRIPT_MARKUP])} }}'
    )
    path = deployments.write_deployment(
        tmp_path_factory.mktemp("console"), sites=2, columns=columns, budget="epsilon = 10"
    )
    with LocalDeployment(path) as deployment:
        study = deployment.start_all().load_study()
        study.query(
            "SELECT tag, COUNT(*) AS n FROM data GROUP BY tag", 2, name=SCRIPT_MARKUP, why=IMAGE_MARKUP
        )
        deployment.start_party("s0", "--approval", "manual")
        for index, (epsilon, why) in enumerate([(1, f"{SCRIPT_MARKUP}\u202e"), (4, "x" * 500)]):
            sql = f"SELECT AVG(age) FROM data WHERE kind = 'a' /* {IMAGE_MARKUP} */"
            options = ["--epsilon", epsilon, "--why", why, "--name", f"={IMAGE_MARKUP}{index}"]
            deployment.spawn_process("analyst", "query", path, sql, *options, "--key", deployment.key)
            deployment.wait_for_log("analyst", "waiting for approval")
        deployment.spawn_process("console", "console", path, "--site", "s0", "--port", 0)
        deployment.wait_for_log("console", "?token=")
        deployment.console_url = deployment.read_log("console").strip()
        yield deployment


@contextlib.contextmanager
def open_client(deployment):
    """Yield a client that has opened the console's link, and the first page."""
    with httpx.Client(trust_env=False, follow_redirects=True) as client:
        page = client.get(deployment.console_url)
        client.base_url = page.url
        yield client, page


def list_states(deployment):
    return [request.state for request in deployment.open_store("s0").list_requests(include_closed=True)]


def test_every_page_needs_the_token_and_a_loopback_host(deployment):
    with open_client(deployment) as (client, page):
        assert "token" not in str(page.url)
        for path in (*PAGES, "audit.csv", "console.css"):
            response = client.get(path)
            assert response.status_code == 200
            assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
            assert client.get(path, headers={"host": "rebound.example"}).status_code == 403
            locked = httpx.get(f"{page.url}{path}?token=wrong", trust_env=False)
            assert (locked.status_code, "s0" in locked.text) == (403, False)
        for path in ("results/2", "results/0", f"results/{10**30}", "audit?page=0", "absent"):
            assert client.get(path).status_code == 404
        assert [cookie.path for cookie in client.cookies.jar] == [page.url.path.rstrip("/")]
    assert stat.S_IMODE(deployment.path.with_name("t.s0.console.key").stat().st_mode) == 0o600


def test_forged_form_decides_nothing(deployment):
    states_before = list_states(deployment)
    with open_client(deployment) as (client, page):
        url = page.url.join(re.search(r'action="([^"]*/approve)"', page.text)[1])
        form = {"form_token": re.search(r'name="form_token" value="(\w+)"', page.text)[1]}
        responses = [
            client.post(url),
            client.post(url, data={"form_token": "é"}),
            client.post(url, data=form, headers={"origin": "http://127.0.0.1:1"}),
            client.post(url, data=form, headers={"origin": "null"}),
            client.post(url, data=form, headers={"sec-fetch-site": "same-site"}),
            httpx.post(url, data=form, trust_env=False),
        ]
        assert [response.status_code for response in responses] == [403] * 6
        assert client.get(url).status_code == 405
        assert client.post(url, data=form | {"reason": "x" * 20_000}).status_code == 413
        assert "has no request" in client.post("requests/absent/approve", data=form).text
    assert list_states(deployment) == states_before


def test_exported_audit_log_has_no_formula(deployment):
    with open_client(deployment) as (client, _):
        rows = list(csv.DictReader(client.get("audit.csv").content.decode("utf-8-sig").splitlines()))
    assert [row["outcome"] for row in rows[:4]] == ["accepted", "released", "queued", "queued"]
    assert rows[2]["name"] == f"'={IMAGE_MARKUP}0"


def test_owner_decides_by_keyboard_at_phone_width(deployment, tmp_path):
    with open_browser(tmp_path) as browser:
        browser.set_width(320)
        browser.open_url(deployment.console_url)
        base_url = browser.evaluate("location.href")
        text_by_page = {}
        for path in reversed(PAGES):
            browser.open_url(base_url + path)
            text_by_page[path] = browser.evaluate("document.body.innerText")
            assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
            assert browser.evaluate("document.querySelector('script, img')") is None
        for expected in (
            "ana asks",
            f"{SCRIPT_MARKUP}\\u202e",
            "No rows. It sends",
            "10% of the whole budget",
            "70%",
        ):
            assert expected in text_by_page[""]
        columns = browser.evaluate(
            "[...document.querySelector('.columns').children].map(item => item.innerText)"
        )
        assert columns == ["age", "kind"]
        assert "80% of the privacy budget is left" in text_by_page["budget"]
        assert f"\n{SCRIPT_MARKUP}\t" in text_by_page["results/1"]
        assert "not private" in text_by_page["data"]
        assert "Problem" not in text_by_page["health"]

        browser.tab_to("button.primary")
        with browser.expect_page_load():
            browser.press_key("Enter")
        assert "You approved" in browser.evaluate("document.querySelector('[role=status]').innerText")
        wait_until(lambda: deployment.get_spent_epsilons() == [3] * 3)
        browser.tab_to("input[name=reason]")
        browser.call("Input.insertText", text="Too costly")
        with browser.expect_page_load():
            browser.press_key("Enter")
        assert deployment.wait_for_exit("analyst") == 4
        assert "Too costly" in deployment.read_log("analyst")
        assert list_states(deployment) == ["charged", "declined"]

        deployment.kill_party("s0")
        browser.open_url(base_url + "health")
        assert "It is not running" in browser.evaluate("document.body.innerText")
        origin = deployment.console_url.partition("?")[0]
        urls = [event["request"]["url"] for event in browser.list_events("Network.requestWillBeSent")]
        assert [url for url in urls if not url.startswith((origin, "data:"))] == []
        assert browser.list_events("Log.entryAdded") == []
