import io
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import veildex
from support import face_model_path, photos_path
from veildex import FaceModel, limits
from veildex.photos import sources

ARCFACE = [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]


@pytest.fixture(scope="module")
def files():
    return sorted((photos_path() / "enrol").glob("*/*.jpg"))


@pytest.fixture(scope="module")
def portrait(files):
    return Image.open(files[0]).convert("RGB")


def saved(image, format, **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def turned_by_exif(image, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def on_a_wall(image, size, corner):
    wall = Image.new("RGB", size, "grey")
    wall.paste(image, corner)
    return wall


def test_it_agrees_with_a_plain_pipeline(face_model, files):
    detector = cv2.FaceDetectorYN.create(str(face_model_path() / "detector.onnx"), "", (250, 250), 0.7)
    recogniser = onnxruntime.InferenceSession(face_model_path() / "recogniser.onnx")
    for file in files[:5]:
        pixels = cv2.imread(str(file))
        row = max(detector.detect(pixels)[1], key=lambda row: row[2] * row[3])
        equations = [line for x, y in row[4:14].reshape(5, 2) for line in ([x, -y, 1, 0], [y, x, 0, 1])]
        a, b, right, down = np.linalg.lstsq(equations, np.ravel(ARCFACE))[0]
        face = cv2.warpAffine(pixels, np.array([[a, -b, right], [b, a, down]]), (112, 112))
        blob = cv2.dnn.blobFromImage(face, 1 / 128, mean=(127, 127, 127), swapRB=True)
        expected = recogniser.run(None, {recogniser.get_inputs()[0].name: blob})[0].ravel()
        found = face_model.faces(file)[0]
        assert found.embedding @ expected / np.linalg.norm(expected) > 0.99
        assert found.box == pytest.approx(row[:4], abs=1)


AS_SAVED = {
    "array": np.asarray,
    "webp": lambda image: saved(image, "WEBP", quality=95),
    "heic": lambda image: saved(image, "HEIF", quality=90),
    "cmyk": lambda image: saved(image.convert("CMYK"), "JPEG", quality=95),
    "grey": lambda image: saved(image.convert("L"), "JPEG", quality=95),
    "16-bit": lambda image: saved(Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257), "PNG"),
    "palette": lambda image: saved(image.quantize(), "PNG"),
    "alpha": lambda image: saved(image.convert("RGBA"), "PNG"),
    "tag lost": lambda image: saved(image.rotate(90), "PNG"),
    "upside down": lambda image: saved(image.rotate(180), "PNG"),
    "48 megapixels": lambda image: turned_by_exif(
        on_a_wall(image.resize((2000, 2000)), (8000, 6000), (9, 9)), "JPEG"
    ),
    "far away": lambda image: saved(on_a_wall(image, (4000, 2250), (700, 500)), "JPEG", quality=95),
    "tight crop": lambda image: saved(image.crop((75, 69, 165, 192)).resize((540, 738)), "JPEG"),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_photographs_as_people_save_them(face_model, portrait, form):
    expected = face_model.embed(np.asarray(portrait))
    assert face_model.embed(AS_SAVED[form](portrait)) @ expected > 0.8


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_box_is_in_the_pixels_of_the_upright_photograph(face_model, portrait, format):
    left, top, width, height = face_model.faces(np.asarray(portrait))[0].box
    wall = on_a_wall(portrait.resize((500, 500)), (1400, 600), (800, 40))
    [face] = face_model.faces(turned_by_exif(wall, format))
    assert face.box == pytest.approx((800 + 2 * left, 40 + 2 * top, 2 * width, 2 * height), abs=15)


def test_each_cause_is_told_apart(face_model, portrait, files, tmp_path, monkeypatch):
    pair = on_a_wall(portrait, (500, 250), (250, 0))
    pair.paste(Image.open(files[1]).resize((180, 180)))
    hidden = portrait.convert("RGBA")
    hidden.putalpha(0)
    huge = bytearray(saved(portrait, "JPEG"))
    size_at = huge.index(b"\xff\xc0") + 5
    huge[size_at : size_at + 4] = (9000).to_bytes(2) * 2
    monkeypatch.setattr(limits, "PHOTOGRAPH_BYTES_MAX", 1 << 20)
    for cause, data in (
        ("no_face", saved(Image.new("RGB", (3000, 1)), "PNG")),
        ("no_face", saved(hidden, "PNG")),
        ("several_faces", saved(pair, "PNG")),
        ("small_face", saved(portrait.resize((60, 60)), "PNG")),
        ("unreadable", b""),
        ("unreadable", b"name,e1\n"),
        ("unreadable", saved(portrait, "JPEG")[:-2000]),
        ("too_large", huge),
        ("too_large", saved(portrait, "JPEG") + bytes(1 << 20)),
    ):
        (tmp_path / "a.jpg").write_bytes(data)
        with pytest.raises(veildex.PhotographError, match=r"a\.jpg: ") as raised:
            face_model.embed(tmp_path / "a.jpg")
        assert raised.value.cause == cause
    assert face_model.faces(np.zeros((9, 9, 3), np.uint8)) == []
    assert face_model.embed(np.asarray(pair), faces="largest") @ face_model.embed(files[0]) > 0.8
    with pytest.raises(veildex.InvalidInputError, match="RGB array of uint8"):
        face_model.embed(np.asarray(portrait) / 255)


def test_threads_may_share_a_model(face_model, portrait):
    sizes = [np.asarray(portrait.resize((side, side))) for side in range(150, 310, 10)]
    with ThreadPoolExecutor(4) as executor:
        together = list(executor.map(face_model.embed, sizes))
    assert np.allclose(together, [face_model.embed(each) for each in sizes], atol=1e-4)


def test_the_ids_of_the_named_models_never_change():
    assert sources.name_of("sface@sha256:3dae8ef5f4c70b586ff76e4d68892f49") == "sface"
    assert sources.name_of("auraface@sha256:87b41c417e60e858755981f0fffbe244") == "auraface"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.toml", 'name = "x"\nchannels = "rgb"\nmean = 0\nstd = 0', "positive number for std"),
        ("model.toml", "name: x", "not valid TOML"),
        ("detector.onnx", "a pointer file", "YuNet"),
        ("recogniser.onnx", "a pointer file", "ONNX model"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, name, content, message):
    for file in face_model_path().iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    (tmp_path / name).write_text(content)
    with pytest.raises(veildex.FaceModelError, match=message):
        FaceModel.load(tmp_path)


def test_a_base_install_imports_and_says_what_to_install():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['cv2', 'onnxruntime', 'PIL', 'huggingface_hub']));"
        "from veildex_tools.cli import main; main()"
    )
    arguments = ["create", "staff", "--face-model", "sface"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert result.returncode == 5
    assert "veildex[photos]" in result.stderr
