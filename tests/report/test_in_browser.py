import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.cli.running import run
from tests.report.browser import Browser
from tests.toy_data import identify, toy_action, write_toy

MARKUP = "\"'></p></script><script>window.ran=1</script><img src=x onerror='window.ran=1'><b id=planted>&amp; 把"
NAME = "<i id=planted>toy"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    write_toy(root, "toy", lengths=(12, 90), cameras=("image", "wrist_image"), instruction=lambda episode: MARKUP)
    write_toy(root, "other", lengths=(5,))
    (root / "mix.yaml").write_text(f'datasets: [{{name: "{NAME}", path: toy}}, other]')
    assert run("report", root, root / "mix.yaml", "-o", root / "report.html").code == 0
    return root / "report.html"


def texts(browser, selector):
    return browser.evaluate(f"[...document.querySelectorAll({selector!r})].map((one) => one.textContent)")


def box_of(browser, selector):
    found = f"document.querySelector({selector!r})"
    return browser.evaluate(f"{found}.scrollIntoView({{block: 'center'}}); {found}.getBoundingClientRect().toJSON()")


def click(browser, selector, across=0.5):
    box = box_of(browser, selector)
    place = {
        "x": box["x"] + across * box["width"],
        "y": box["y"] + box["height"] / 2,
        "button": "left",
        "clickCount": 1,
    }
    browser.call("Input.dispatchMouseEvent", type="mousePressed", buttons=1, **place)
    browser.call("Input.dispatchMouseEvent", type="mouseReleased", **place)


def on_screen(browser, selector):
    box = box_of(browser, selector)
    shot = Image.open(io.BytesIO(base64.b64decode(browser.call("Page.captureScreenshot")["data"])))
    return np.asarray(shot.convert("RGB").crop([round(box[side]) for side in ("left", "top", "right", "bottom")]))


def test_markup_stays_text_and_nothing_is_fetched(browser, page):
    browser.open(page)
    assert set(texts(browser, "#dataset-0 .instruction")) == {MARKUP}
    assert texts(browser, "#dataset-0 h2") == [NAME]
    assert browser.evaluate("[window.ran, document.getElementById('planted'), document.scripts.length]") == [
        None,
        None,
        1,
    ]
    assert browser.evaluate("[...document.images].every((image) => image.naturalWidth === 224)")
    assert browser.heard("Runtime.exceptionThrown") == browser.heard("Log.entryAdded") == []
    urls = {event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")}
    assert {url for url in urls if not url.startswith("data:image/")} == {page.as_uri()}


def test_the_policy_refuses_any_other_script_or_file(browser, page):
    Image.new("RGB", (4, 4)).save(page.with_name("beside.png"))
    browser.open(page)
    added = (
        "document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'})); window.ran"
    )
    assert browser.evaluate(added) is None
    loads = "Object.assign(new Image(), {src: 'beside.png'}).decode().then(() => true, () => false)"
    assert browser.evaluate(loads) is False


def test_scrubbing_keeps_frames_cursor_and_values_together(browser, page):
    browser.open(page, prefers_reduced_motion="reduce")
    click(browser, "#dataset-0 .tabs button:nth-child(2)")
    player = "#dataset-0 .player:not([hidden])"
    for control, across in ((".curve", 0.3), ("input", 0.8)):
        click(browser, f"{player} {control}", across)
        step = int(texts(browser, f"{player} .step")[0].removeprefix("step "))
        assert abs(step - across * 89) < 4
        for camera in range(2):
            assert identify(on_screen(browser, f"{player} figure:nth-child({camera + 1}) .frame")) == (camera, 1, step)
        assert list(map(float, texts(browser, f"{player} .value"))) == pytest.approx(toy_action(1, step), rel=0.01)
        cursor, curve = box_of(browser, f"{player} .cursor"), box_of(browser, f"{player} .curve")
        assert (cursor["x"] - curve["x"]) / curve["width"] == pytest.approx(step / 89, abs=0.01)


def test_an_episode_in_view_plays_until_it_is_paused(browser, page):
    browser.open(page, prefers_reduced_motion="no-preference")
    box_of(browser, ".player")
    moved = "new Promise((done) => setInterval(() => document.querySelector('input').value > 1 && done(true), 20))"
    assert browser.evaluate(moved)
    click(browser, ".play")
    before = texts(browser, ".step")[0]
    browser.evaluate("new Promise((done) => setTimeout(done, 500))")
    assert texts(browser, ".step")[0] == before


def test_light_dark_and_narrow(browser, page):
    levels = {}
    for scheme in ("light", "dark"):
        browser.open(page, prefers_color_scheme=scheme)
        levels[scheme] = np.median(on_screen(browser, "header"))
    assert levels["light"] > 200 > 50 > levels["dark"]
    browser.call("Emulation.setDeviceMetricsOverride", width=420, height=800, deviceScaleFactor=1, mobile=False)
    overflow = browser.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")
    browser.call("Emulation.clearDeviceMetricsOverride")
    assert overflow == 0
