"""Diagram construction, layout and rendering."""

import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import mgekit
from mgekit import ops

DIGITS = Path(__file__).parents[2] / "examples" / "digits" / "digits.mge"
SVG = "{http://www.w3.org/2000/svg}"
MARKUP_NAME = '</title><script>x</script>"\\N&lt;{{picture}}\0'


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_headings(svg):
    groups = ElementTree.fromstring(svg).iter(f"{SVG}g")
    return [g.find(f"{SVG}text").text for g in groups if g.get("class") == "node"]


def test_model_renders_as_svg_in_a_notebook():
    assert parse_headings(mgekit.load(DIGITS)._repr_svg_()).count("Convolution") == 2


def test_oversized_model_has_no_notebook_svg(monkeypatch):
    monkeypatch.setenv("MGEKIT_MAX_DRAWN", "5")
    assert mgekit.load(DIGITS)._repr_svg_() is None


def test_tensor_names_are_escaped():
    mgekit.save(mgekit.Model({MARKUP_NAME: -ops.input(MARKUP_NAME, "float32", (1,))}), "m.mge")
    for target in ("m.svg", "m.html", "m.dot"):
        mgekit.draw("m.mge", target)
    titles = ElementTree.parse("m.svg").iter(f"{SVG}title")
    assert MARKUP_NAME[:-1] + r"\x00" in next(titles).text
    assert Path("m.html").read_text("utf-8").count("<script>") == 1
    assert r"</script>\"\\N&amp;lt;" in Path("m.dot").read_text("utf-8")


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1000,600"):
        options.add_argument(f"--{flag}")
    for flag in ("no-proxy-server", "host-resolver-rules=MAP * ~NOTFOUND"):  # no network at all
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_page_supports_search_selection_and_zoom(browser):
    mgekit.draw(mgekit.rename(mgekit.load(DIGITS), {"scores": MARKUP_NAME}), "m.html")
    browser.get(Path("m.html").resolve().as_uri())

    def find_element(selector):
        return browser.find_element("css selector", selector)

    find_element("#search").send_keys("convolution [32")
    assert find_element("#count").text == "No match"
    find_element("#search").clear()
    find_element("#search").send_keys("pooling max\n")
    assert find_element("#count").text == "2 of 2"
    assert "window_h 2" in find_element("#details").text

    browser.find_elements("css selector", ".node")[-1].click()
    assert MARKUP_NAME[:-1] in find_element("#details").text

    height = find_element("svg").size["height"]
    find_element("#in").click()
    assert find_element("svg").size["height"] == pytest.approx(1.25 * height, abs=2)
    find_element("#fit").click()
    assert find_element("svg").size["height"] <= find_element("main").size["height"]
    assert browser.get_log("browser") == []


def build_deep_model(blocks=6):
    """Build blocks of two submodules of 15 operators. The first block is called again last."""
    y = ops.input("x", "float32", (1, 4))
    names = {}
    for block in [*range(blocks), 0]:
        start = y
        for submodule in "ab":
            for step in range(15):
                y = ops.tanh(y) if step else y + start
                names[y] = f"net.blocks.{block}.{submodule}.step{step}_{len(names)}"
    return mgekit.rename(mgekit.Model({"y": y}), names)


def test_large_model_is_collapsed_by_module():
    drawing = mgekit.draw(build_deep_model(), "m.svg")
    blocks = [f"net.blocks.{i}" for i in (0, 1, 2, 3, 4, 5, 0)]
    assert parse_headings(Path("m.svg").read_bytes())[1:-1] == blocks
    assert drawing.to_dict() == {"target": "m.svg", "boxes": 9, "arrows": 8}
    assert "<svg" in drawing._repr_html_()
    assert mgekit.draw(build_deep_model(), "m.svg", flat=True).boxes == 7 * 30 + 2
    assert mgekit.draw(build_deep_model(), "m.dot").boxes == 7 * 30 + 2


def test_node_shows_the_main_output_shape():
    channel = np.ones((1, 3, 1, 1), "float32")
    y = ops.batch_norm(ops.input("x", "float32", (2, 3, 5, 5)), *[channel] * 4)
    mgekit.draw(mgekit.Model({"y": y}), "m.dot")
    assert re.search(r'label="BatchNorm[^"]*→ \[2,3,5,5\]"', Path("m.dot").read_text("utf-8"))


def test_fallback_layout_works_without_graphlay(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphlay", None)
    drawing = mgekit.draw(build_deep_model(1), "m.svg", flat=True)
    svg = ElementTree.parse("m.svg")
    assert len(list(svg.iter(f"{SVG}polyline"))) == drawing.arrows
    positions = [g.get("transform") for g in svg.iter(f"{SVG}g") if g.get("class") == "node"]
    assert len(set(positions)) == drawing.boxes


def test_page_expands_a_module_on_click(browser):
    mgekit.draw(build_deep_model(), "m.html")
    browser.get(Path("m.html").resolve().as_uri())

    def find_visible(selector):
        return browser.find_elements("css selector", f"section:not([hidden]) {selector}")

    def get_heading():
        return browser.find_element("id", "title").text

    find_visible("[data-view]")[2].click()
    assert get_heading() == "net.blocks.2"
    find_visible("[data-view]")[1].click()
    assert (get_heading(), len(find_visible(".node"))) == ("net.blocks.2.b", 2 + 15 + 1)
    browser.find_element("css selector", "body").send_keys("\ue00c")  # Escape
    assert get_heading() == "net.blocks.2"
    browser.find_element("css selector", "#path button").click()
    assert get_heading() == "model"
    browser.find_element("id", "search").send_keys("blocks.4.a.step7")
    assert get_heading() == "net.blocks.4.a"
    assert browser.get_log("browser") == []
