"""Chromium, and a person at its keyboard and mouse."""

import contextlib
import shutil
import time

import pytest

from agent_runtime.bus.approvals import Approval, Approvals
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import DeadLetter


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as driver:
        flags = ["--no-proxy-server", "--disable-background-networking"]
        with contextlib.closing(
            driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        ) as started:
            yield started


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def page(browser):
    """No script may fail, break the page's policy or ask anything of another host."""
    options = {"viewport": {"width": 1360, "height": 900}, "permissions": ["clipboard-read", "clipboard-write"]}
    with contextlib.closing(browser.new_context(**options)) as context:
        faults = []
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: faults.append(str(error.error)))
        context.on("dialog", lambda dialog: faults.append(dialog.message))
        context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        context.on(
            "request", lambda r: r.url.startswith(("http://127.0.0.1:", "file:", "blob:")) or faults.append(r.url)
        )
        yield context.new_page()
    assert faults == []


def visit(page, api, view):
    page.goto(api.link)
    page.get_by_role("link", name=view, exact=True).click()


def paste(page, text):
    """Over whatever the focused field holds."""
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.keyboard.press("Control+a")
    page.keyboard.press("Control+v")


def retype(field, text):
    field.press("Control+a")
    field.press("Delete")
    field.press_sequentially(text)


def tab_to(page, target):
    """Tab or Shift+Tab, whichever leads there, until it has the focus."""
    way = "node => node === document.activeElement ? '' : node.compareDocumentPosition(document.activeElement) & 4"
    for _ in range(150):
        if (is_behind := target.evaluate(way)) == "":
            return
        page.keyboard.press("Shift+Tab" if is_behind else "Tab")
    raise AssertionError(f"Tab never reaches {target}")


def press(page, name, role="button", within=None):
    from playwright.sync_api import expect

    target = (within or page).get_by_role(role, name=name, exact=True).first
    tab_to(page, target)
    expect(target).to_be_enabled()
    page.keyboard.press("Enter")


def saved(page, button, folder):
    with page.expect_download() as download:
        press(page, button)
    download.value.save_as(file := folder / download.value.suggested_filename)
    return file


def stop_time(page):
    """The page's timers then run only for `page.clock.run_for`, so a gap between presses is exact under any load."""
    page.clock.install(time=time.time() - 60)
    page.clock.pause_at(time.time())


def lose_the_next_reply(page, pattern):
    """The server gets the request, and the page no answer."""

    def drop(route):
        route.fetch()
        route.abort()

    page.route(pattern, drop, times=1)


def ask_approval(bus, name, **fields):
    given = {"agent": "helper", "tool": f"push {name}", "arguments": {}, "deadline": time.time() + 900} | fields
    Approvals(Producer(bus.connect("agent"))).request(Approval(id=name, **given))


def bury(bus, name, address="designer", payload_type="chat", payload=None, **fields):
    """Makes a dead letter."""
    payload = {"message": f"about {name}"} if payload is None else payload
    message = Envelope(
        id=name, trace_id=name, sender="ada", recipient=address, payload_type=payload_type, payload=payload
    )
    letter = DeadLetter(message=message, address=address, pool=address, deliveries=5, **fields)
    bus.admin.hset("fw:dead", name, letter.model_dump_json())
