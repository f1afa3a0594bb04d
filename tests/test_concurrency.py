"""One `Judge` serves several threads at once."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier

import pandas as pd
import torch
from conftest import GENERATED_PORTRAIT, PORTRAIT
from PIL import Image

from red.data.images import open_image
from red.predict import Judge
from red.predict.evidence import render_heatmap


def test_concurrent_calls_give_the_serial_rows(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    genuine, generated = (open_image(path).resize((160, 180)) for path in (PORTRAIT, GENERATED_PORTRAIT))
    animation = io.BytesIO()
    genuine.save(animation, "WEBP", save_all=True, append_images=[generated], duration=1000)
    inputs = [genuine, generated, animation.getvalue(), [Path(GENERATED_PORTRAIT)] * 2, b"no image"]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)  # a thread that loses RED's limit gets an error row
    judge = Judge()
    barrier = Barrier(len(inputs))

    def predict_together(source):
        barrier.wait(timeout=60)
        return judge.predict(source)

    with ThreadPoolExecutor(len(inputs)) as pool:
        futures = [pool.submit(predict_together, source) for source in inputs]
        render_heatmap(judge, torch.full((1, 3, 256, 256), 0.5), 0.5, "gradcam")  # puts hooks on the model
    assert Image.MAX_IMAGE_PIXELS == 1000
    for source, future in zip(inputs, futures):
        rows = future.result()
        assert (rows.verdict == "error").all() == (source == b"no image")
        pd.testing.assert_frame_equal(rows, judge.predict(source), atol=1e-5)
