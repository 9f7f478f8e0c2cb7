"""Images as users give them, and the reference's view of them."""

import io
import json

import PIL.Image
import pytest

from tests import honest
from vllm_spyre_tests import Image, Output, Request, Transcript, UsageError
from vllm_spyre_tests._base import files
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import Judge
from vllm_spyre_tests._records import Query, Scenario

MESSAGES = [{"role": "user", "content": "See <image>."}]
DRAWN = Image(seed=1, width=40, height=20)


def scenario_with(folder, *images):
    request = {"prompt": [1], "messages": MESSAGES, "images": images}
    (folder / "s.json").write_text(json.dumps({"format": 1, "requests": [request]}))
    return files.load(Scenario, folder / "s.json", "scenario")


def test_a_scenario_keeps_its_image_when_the_file_is_gone(tmp_path):
    DRAWN.pixels().save(tmp_path / "a cat.png")
    scenario = scenario_with(tmp_path, {"file": "a cat.png"})
    (tmp_path / "a cat.png").unlink()
    (image,) = Scenario.model_validate_json(scenario.model_dump_json()).requests[0].images
    assert image.pixels().tobytes() == DRAWN.pixels().tobytes()


def test_a_photo_is_upright_and_in_rgb_when_it_is_sent(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # taken on its side
    DRAWN.pixels().convert("CMYK").save(tmp_path / "photo.jpg", exif=exif)
    sent = Image(data=Image.from_file(tmp_path / "photo.jpg").data_url().partition(",")[2]).pixels()
    assert (sent.mode, sent.size) == ("RGB", (20, 40))


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([{"file": "https://example.com/cat.png"}], "fetches none"),
        ([{"file": "absent.png"}], "absent.png: cannot read"),
        ([{"file": "cut.png"}], "no whole image"),
        ([{"file": "huge.png"}], "at most 4 MiB"),
        ([{"seed": 1, "width": 4000, "height": 4000}], "at most 4,194,304 pixels"),
        ([{"seed": 1}], "either seed, width and height"),
        ([DRAWN.compact()] * 2, "2 images, and 1 <image>"),
    ],
)
def test_a_bad_image_names_its_cause(tmp_path, images, cause):
    DRAWN.pixels().save(png := io.BytesIO(), "PNG")
    (tmp_path / "cut.png").write_bytes(png.getvalue()[:-400])
    (tmp_path / "huge.png").write_bytes(png.getvalue() + bytes(4 * 2**20))
    with pytest.raises(UsageError, match=cause):
        scenario_with(tmp_path, *images)


@pytest.mark.parametrize("model", ["tiny-llava-next", "tiny-mistral3"])
def test_the_answer_to_another_image_fails(references, model):
    reference = references.of(model, None, "decoder", False)
    prompt = reference.chat(MESSAGES, [DRAWN])
    request = Request(prompt, messages=MESSAGES, images=[DRAWN], max_tokens=1, logprobs=5)
    listed = reference.expect([Query(request=request, tokens=[65])])[0].tokens[0].logprobs
    top = sorted(listed, key=listed.get, reverse=True)[:5]
    output = Output(request=0, tokens=top[:1], logprobs=[{token: listed[token] for token in top}])

    def is_wrong(request):
        transcript = Transcript(requests=[request], outputs=[output])
        findings = Judge(honest.FLOAT32, reference, FEATURES).judge(transcript).findings
        return "logprob" in {finding.kind for finding in findings}

    assert not is_wrong(request)
    assert is_wrong(request.but(images=[DRAWN.but(seed=2)]))
