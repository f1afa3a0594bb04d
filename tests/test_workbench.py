"""The workbench in real JupyterLab, in Chromium. All tests share one server, one kernel and one page."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import zipfile

import pytest
from chromium import open_page
from conftest import GENERATED_PORTRAIT, PORTRAIT, ROOT, run_cli_expecting_error
from jupyter_server.serverapp import list_running_servers
from PIL import Image
from playwright.sync_api import expect

from red.evaluation import evaluate
from red.files import read_csv
from red.training import train

pytestmark = pytest.mark.browser

IMAGE_SIZES = (64, 48)
RECORD_STATES = """() => {
  window.observer?.disconnect();
  window.states = [];
  const find = (selector) => document.querySelector(selector);
  window.observer = new MutationObserver(() => window.states.push({
    message: find(".red-progress").textContent,
    fraction: parseFloat(find(".widget-hprogress .progress-bar").style.width) / 100,
    caption: find(".red-heatmap .widget-html").textContent.trim(),
  }));
  window.observer.observe(find(".jp-Notebook"), { subtree: true, childList: true, attributes: true });
}"""


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    """A directory with two barely trained runs, which differ only in their image size."""
    directory = tmp_path_factory.mktemp("project")
    for size in IMAGE_SIZES:
        best = train(tiny(image_size=size, epochs=1, max_samples=16), directory / f"runs/{size}/resnet50")
        evaluate([best], tiny(image_size=size, attack=False), best.parent)
    return directory


@pytest.fixture(scope="module")
def notebook_url(project):
    theme_directory = project / "jupyter/lab/user-settings/@jupyterlab/apputils-extension"
    theme_directory.mkdir(parents=True)
    (theme_directory / "themes.jupyterlab-settings").write_text('{"theme": "JupyterLab Dark"}')
    (project / "nbs").mkdir()
    shutil.copy(ROOT / "nbs/09_workbench.ipynb", project / "nbs")
    token = secrets.token_hex()
    jupyter_directory = str(project / "jupyter")
    environment = os.environ | dict.fromkeys(
        ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"], jupyter_directory
    )
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--IdentityProvider.token={token}"]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly"]
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=project, env=environment
    ) as server:
        try:
            while not list(list_running_servers(jupyter_directory)):
                assert server.poll() is None
                time.sleep(0.3)
            server_info = next(list_running_servers(jupyter_directory))
            yield f"{server_info['url']}lab/tree/nbs/09_workbench.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def page(notebook_url):
    with open_page(1280, 1400) as page:
        page.goto(notebook_url)
        expect(page.get_by_text("| Idle")).to_be_visible()
        assert page.locator(".jp-Notebook img").count() == 0  # no stored image resembles the live widget
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        expect(page.locator(".red-verdict")).to_contain_text("A generated portrait (sample): fake")
        yield page


def find_dropdown(page, title):
    return page.locator(".widget-dropdown", has=page.get_by_text(title, exact=True)).locator("select")


def list_options(page, title):
    return [
        " ".join(text.split()) for text in find_dropdown(page, title).locator("option").all_text_contents()
    ]


def get_selected_option(page, title):
    return " ".join(find_dropdown(page, title).evaluate("list => list.selectedOptions[0].text").split())


def select_run(page, size):
    """Select the errors of the run at `size` pixels, and wait until its first one is drawn."""
    (index,) = (
        index for index, label in enumerate(list_options(page, "Run errors")) if f"{size} px" in label
    )
    find_dropdown(page, "Run errors").select_option(index=index)
    expect(page.locator(".red-verdict")).to_contain_text(f"the run (resnet50, {size} px)")
    expect(page.locator(".red-heatmap")).to_contain_text("strong sign")


def upload_files(page, *files):
    """Upload `files`, wait until the kernel has handled them, and return the lines of their outcomes."""
    button = page.locator("button.widget-upload")
    with page.expect_file_chooser() as chooser:
        button.click()
    chooser.value.set_files(files)
    expect(button).to_have_text("Upload")
    expect(page.locator(".red-progress")).to_be_hidden()
    expect(page.locator(".red-uploads")).to_contain_text(os.path.basename(files[-1]))
    return page.locator(".red-uploads").inner_text().strip().splitlines()


def test_most_suspect_face_is_first_and_sliders_change_it(page, tmp_path):
    pair = Image.new("RGB", (800, 400))
    pair.paste(Image.open(PORTRAIT).resize((341, 400)))
    pair.paste(Image.open(GENERATED_PORTRAIT).resize((400, 400)), (400, 0))
    pair.save(tmp_path / "pair.png")
    upload_files(page, tmp_path / "pair.png")
    headline, first_face, second_face = page.locator(".red-verdict").inner_text().strip().splitlines()
    assert headline == "pair.png: fake. Face 2 of 2 looks AI-generated."
    assert first_face.startswith("Face 2: fake")
    assert second_face.startswith("Face 1: ")
    assert get_selected_option(page, "Show") == "Face 2"
    expect(page.get_by_alt_text("Colour scale")).to_be_visible()
    widget = page.locator(".jp-OutputArea-output .widget-vbox").first
    assert '"fake" verdicts will be right' in widget.inner_text()
    assert widget.evaluate("box => box.scrollWidth <= box.clientWidth")
    page.screenshot(path=tmp_path / "workbench.png")

    page.locator(".widget-slider", has_text="eps").locator(".noUi-handle").focus()
    page.keyboard.press("End")
    expect(page.locator(".red-modified")).to_contain_text("Face 2, attacked by 16 grey levels")
    find_dropdown(page, "Picture").select_option(index=1)
    expect(page.locator(".red-verdict")).to_contain_text("Grace Hopper (sample): ")
    expect(page.locator(".red-modified")).not_to_contain_text("attacked")


def test_each_run_lists_all_of_its_own_errors(page, project):
    for size in IMAGE_SIZES:
        predictions = read_csv(project / f"runs/{size}/resnet50/predictions.csv")
        errors = predictions.query("attack == 'none' and pred != label")
        select_run(page, size)
        assert f"{size} px" in get_selected_option(page, "Model")
        listed = [re.search(r" (\S+): (\w+),", label).groups() for label in list_options(page, "Error")]
        expected = [
            (os.path.basename(row.path), "fake" if row.label else "real") for row in errors.itertuples()
        ]
        assert sorted(listed) == sorted(expected)


@pytest.mark.parametrize("model_index", [1, 0])
def test_upload_after_a_runs_error_uses_the_chosen_model(model_index, page):
    find_dropdown(page, "Model").select_option(index=model_index)
    chosen_model = list_options(page, "Model")[model_index]
    select_run(page, 64)
    heading, _ = upload_files(page, GENERATED_PORTRAIT)
    assert chosen_model in heading
    assert get_selected_option(page, "Model") == chosen_model


def test_every_upload_has_progress_and_an_outcome(page, tmp_path):
    small_portrait = Image.open(PORTRAIT).reduce(2)
    (tmp_path / "other").mkdir()
    small_portrait.save(tmp_path / "a.png")
    small_portrait.rotate(5).save(tmp_path / "other/a.png")
    (tmp_path / "broken.jpg").write_text("not a picture")
    shutil.copy(GENERATED_PORTRAIT, tmp_path / "generated.jpg")
    Image.new("RGB", (4200, 1200)).save(tmp_path / "large.bmp")
    assert (tmp_path / "large.bmp").stat().st_size > 15e6
    names = ["a.png", "other/a.png", "broken.jpg", "generated.jpg", "large.bmp"]
    page.evaluate(RECORD_STATES)
    _, *outcomes = upload_files(page, *(tmp_path / name for name in names))
    assert [line.partition(":")[0] for line in outcomes] == ["a.png", "a.png (2)", *names[2:]]
    assert "error. The file is not a JPEG" in outcomes[2]
    assert "No face was found" in outcomes[4]
    assert page.locator(".red-verdict").inner_text().strip().startswith("generated.jpg: fake")
    states = page.evaluate("states")
    assert any("Judging broken.jpg, file 3 of 5" in state["message"] for state in states)
    assert any(
        "Receiving large.bmp" in state["message"] and 0.2 < state["fraction"] < 0.9 for state in states
    )


@pytest.mark.parametrize(
    "name, members",
    [
        ("empty.zip", []),
        ("directories.zip", ["pictures/"]),
        ("letter.docx", ["word/document.xml", "word/styles.xml"]),
    ],
)
def test_archive_without_pictures_says_what_the_command_says(name, members, page, tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        for member in members:
            archive.writestr(member, "")
    command_output = run_cli_expecting_error("predict", tmp_path / name) + capsys.readouterr().out
    upload_files(page, tmp_path / name)
    verdict = page.locator(".red-verdict").inner_text().strip()
    assert verdict.startswith(f"{name}: error. ")
    assert verdict.removeprefix(f"{name}: error. ").removesuffix(".") in command_output
    assert not any(".xml" in label for label in list_options(page, "Picture"))
    assert not page.locator(".red-heatmap").is_visible()


def test_mac_zip_shows_only_its_pictures(page, tmp_path):
    with zipfile.ZipFile(tmp_path / "mac.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.jpg", "resource fork")
        archive.write(GENERATED_PORTRAIT, "a.jpg")
    _, outcome, skipped = upload_files(page, tmp_path / "mac.zip")
    assert outcome.startswith("mac.zip/a.jpg: fake")
    assert skipped.startswith("mac.zip: 1 skipped")
    assert get_selected_option(page, "Picture") == "mac.zip/a.jpg"


def test_picture_without_a_face_has_no_heatmap(page, tmp_path):
    Image.linear_gradient("L").save(tmp_path / "wall.png")
    upload_files(page, tmp_path / "wall.png")
    expect(page.locator(".red-verdict")).to_contain_text("wall.png: unsure. No face was found")
    expect(page.get_by_text("The whole picture")).to_be_visible()
    assert not page.locator(".red-heatmap").is_visible()


def test_slow_heatmaps_show_progress_in_place_of_the_old_map(page):
    select_run(page, 48)
    for method in ("lime", "shap", "rise"):
        page.evaluate(RECORD_STATES)
        find_dropdown(page, "Heatmap").select_option(method)
        page.wait_for_function("method => states.some(state => state.message.includes(method))", arg=method)
        expect(page.locator(".red-progress")).to_be_hidden()
        states = [state for state in page.evaluate("states") if method in state["message"]]
        assert {state["caption"] for state in states if state["fraction"] < 1} == {""}
        expect(page.locator(".red-heatmap")).to_contain_text("strong sign")
    assert any(0.2 < state["fraction"] < 0.8 for state in states)  # RISE scores one image at a time
