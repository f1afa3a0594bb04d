"""What a file says of itself, on files that the tests write."""

import datetime
import gzip
import io
import json
import socket
import struct
import threading
import time
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import av
import c2pa
import numpy as np
import pillow_heif
import pytest
from conftest import PORTRAIT, run_cli
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from PIL import ExifTags, Image, PngImagePlugin
from pypdf import PdfReader

from red.files import read_csv
from red.predict import Judge
from red.predict.decision_rule import DecisionRule
from red.predict.inputs import expand_archives, list_inputs
from red.predict.metadata_fields import Field, limit_fields
from red.predict.provenance import read_declaration

IPTC = "http://cv.iptc.org/newscodes/digitalsourcetype/"
A1111 = "a duck\nNegative prompt: grey\nSteps: 15, Sampler: UniPC, CFG scale: 5, Seed: 2"


@pytest.fixture(scope="module")
def judge():
    """A `Judge` that predicts every face real, so that only a declaration can change its verdict."""
    judge = Judge("bundled:detector")
    judge.rule = DecisionRule(low=1, high=2, patch_high=1)
    return judge


def encode_image_file(kind="JPEG", face=True, **options):
    image = Image.open(PORTRAIT) if face else Image.new("RGB", (64, 64), "teal")
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def make_xmp(attributes="", inside=""):
    return (
        (
            '<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
            '<r:Description xmlns:i="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" '
            'xmlns:dcterms="http://purl.org/dc/terms/" '
            f"{attributes}>{inside}</r:Description></r:RDF></x:xmpmeta>"
        )
        .replace("r:", "rdf:")
        .replace("xmlns:r=", "xmlns:rdf=")
        .encode()
    )


def encode_png(late=False, **text):
    info = PngImagePlugin.PngInfo()
    for name, value in text.items():
        info.add_text(name, value)
    content = encode_image_file("PNG", pnginfo=info)
    start = content.index(b"tEXt") - 4
    end = content.index(b"IDAT") - 4
    return content[:start] + content[end:-12] + content[start:end] + content[-12:] if late else content


def make_exif(comment=None, make="Google"):
    tags = Image.Exif()
    tags[0x010F] = make
    if comment:
        tags.get_ifd(0x8769)[0x9286] = comment
    return tags


def create_signer():
    """Return a C2PA signer under a new certificate authority."""
    keys = [ec.generate_private_key(ec.SECP256R1()) for _ in range(2)]
    now = datetime.datetime.now(datetime.UTC)
    names = [x509.Name.from_rfc4514_string(f"CN={name},O=Tests") for name in ("signer", "authority")]
    chain = b""
    for is_ca, (key, name) in enumerate(zip(keys, names)):
        draft = x509.CertificateBuilder(
            names[1],
            name,
            key.public_key(),
            1 + is_ca,
            now - datetime.timedelta(1),
            now + datetime.timedelta(1),
        )
        for extension in (
            x509.BasicConstraints(bool(is_ca), None),
            x509.KeyUsage(True, *[False] * 4, bool(is_ca), *[False] * 3),
            x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.EMAIL_PROTECTION]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(keys[1].public_key()),
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        ):
            draft = draft.add_extension(extension, False)
        chain += draft.sign(keys[1], hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return c2pa.Signer.from_callback(
        lambda data: keys[0].sign(data, ec.ECDSA(hashes.SHA256())), c2pa.C2paSigningAlg.ES256, chain.decode()
    )


def sign_manifest(content, actions, parent=None, ingredient=None, mime_type="image/jpeg", **options):
    """Return `content` with a manifest. `options`: `assertions`, `generator`, or actions assertion keys."""
    manifest = {
        "claim_generator_info": [{"name": options.pop("generator", "Editor")}],
        "assertions": options.pop("assertions", []),
    }
    manifest["assertions"].append({"label": "c2pa.actions.v2", "data": {"actions": actions, **options}})
    settings = c2pa.Settings.from_dict(
        {"verify": {"verify_after_sign": False}, "builder": {"thumbnail": {"enabled": False}}}
    )
    builder = c2pa.Builder(json.dumps(manifest), context=c2pa.Context(settings))
    if parent:
        description = {"title": "parent", "relationship": "parentOf", "label": "parent", **(ingredient or {})}
        builder.add_ingredient(json.dumps(description), "image/jpeg", io.BytesIO(parent))
    output = io.BytesIO()
    builder.sign(create_signer(), mime_type, io.BytesIO(content), output)
    return output.getvalue()


def sign_created(content, source_type, agent="Painter"):
    action = {"action": "c2pa.created", "digitalSourceType": IPTC + source_type, "softwareAgent": agent}
    return sign_manifest(content, [action])


GENERATED = {
    "c2pa": lambda: sign_created(encode_image_file(), "trainedAlgorithmicMedia"),
    "xmp attribute": lambda: encode_image_file(
        xmp=make_xmp(f'i:DigitalSourceType="{IPTC}trainedAlgorithmicMedia"')
    ),
    "xmp element": lambda: encode_image_file(
        "WEBP", xmp=make_xmp("", f"<i:DigitalSourceType>{IPTC}trainedAlgorithmicMedia</i:DigitalSourceType>")
    ),
    "png text": lambda: encode_png(parameters=A1111),
    "text after the pixels": lambda: encode_png(late=True, parameters=A1111),
    "comfyui": lambda: encode_png(prompt='{"3": {"inputs": {}, "class_type": "KSampler"}}'),
    "novelai": lambda: encode_png(Software="NovelAI"),
    "exif": lambda: encode_image_file(exif=make_exif(b"UNICODE\0" + A1111.encode("utf-16-be"))),
}


@pytest.mark.parametrize("kind", GENERATED)
def test_declaration_sets_the_verdict_and_keeps_the_score(kind, judge):
    content = GENERATED[kind]()
    row, stripped = judge.predict(content, np.asarray(Image.open(io.BytesIO(content)))).itertuples()
    assert (row.verdict, stripped.verdict, stripped.declared) == ("fake", "real", "")
    assert (row.kind, stripped.kind) == ("generated", "")
    assert row.declared.startswith("generated") and row.declared in row.reason
    assert row.p_fake == pytest.approx(stripped.p_fake, abs=1e-4)


def test_declaration_applies_without_a_face_and_to_pillow_images(judge):
    wall = sign_created(encode_image_file(face=False), "trainedAlgorithmicMedia")
    rows = judge.predict(
        wall,
        Image.open(io.BytesIO(encode_png(parameters=A1111))),
        Image.open(io.BytesIO(GENERATED["exif"]())),
    )
    assert list(rows.verdict) == ["fake"] * 3 and "signature intact" in rows.declared[0]
    altered = judge.predict(wall[:-6] + b"\0" + wall[-5:]).iloc[0]
    assert altered.verdict == "unsure" and "changed since signing" in altered.declared


def test_declared_edit_is_never_real(judge):
    edit = "compositeWithTrainedAlgorithmicMedia"
    rows = judge.predict(
        sign_created(encode_image_file(), edit),
        encode_image_file(xmp=make_xmp(f'i:DigitalSourceType="{IPTC}{edit}"')),
    )
    assert set(rows.verdict) == {"unsure"} and rows.declared.str.startswith("edited with a generator").all()


def test_other_metadata_does_not_change_the_verdict(judge):
    caption = (
        f"<dcterms:description>Made with Midjourney? {IPTC}trainedAlgorithmicMedia</dcterms:description>"
    )
    files = [
        sign_created(encode_image_file(), "digitalCapture"),
        encode_image_file(exif=make_exif(), xmp=make_xmp("", caption)),
        encode_image_file(xmp=b"<broken"),
    ]
    assert set(judge.predict(files, encode_png(Title="Stable Diffusion on trial")).declared) == {""}
    strict = Judge("bundled:detector")
    strict.rule = DecisionRule(low=-1, high=0)
    assert set(strict.predict(files).verdict) == {"fake"}


def test_remote_manifest_is_not_fetched(judge, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        calls = []
        port = listener.getsockname()[1]

        def accept_connection():
            connection, _ = listener.accept()
            calls.append(connection)
            connection.close()

        threading.Thread(target=accept_connection, daemon=True).start()
        content = encode_image_file(xmp=make_xmp(f'dcterms:provenance="http://127.0.0.1:{port}/manifest"'))
        assert judge.predict(content).declared[0] == "" and not calls
        monkeypatch.setattr(
            "red.predict.content_credentials.OFFLINE", {"verify": {"remote_manifest_fetch": True}}
        )
        judge.predict(content)
        assert calls, "the listener would not have noticed"


def test_c2pa_agent_name_is_truncated_and_escaped(tmp_path, capsys):
    agent = '\x1b[2J<script>alert(1)</script> #panic("x")' + "A" * 5000
    (tmp_path / "a.jpg").write_bytes(
        sign_created(encode_image_file(face=False), "trainedAlgorithmicMedia", agent)
    )
    for report in ("r.html", "r.pdf"):
        run_cli("predict", tmp_path, "--out", "rows.csv", "--report", report)
    assert "\x1b" not in capsys.readouterr().out and len(read_csv("rows.csv").declared[0]) < 160
    assert "<script>alert" not in Path("r.html").read_text("utf-8")
    assert '#panic("x")' in PdfReader("r.pdf").pages[0].extract_text()


TRAINED = IPTC + "trainedAlgorithmicMedia"
SOURCE_TYPE_XMP = make_xmp(f'i:DigitalSourceType="{TRAINED}"')
TC260_NAMESPACE = 'xmlns:t="http://www.tc260.org.cn/ns/AIGC/1.0/"'
PLAIN_JPEG = encode_image_file(face=False)
CREATED = {"action": "c2pa.created"}
OPENED = {"action": "c2pa.opened", "parameters": {"ingredientIds": ["parent"]}}
AI_CREATED = CREATED | {"digitalSourceType": TRAINED}


def get_declaration(content):
    return read_declaration(io.BytesIO(content))


def get_origin(content):
    """Return the declaration's text up to its source, after checking that `generated` agrees with it."""
    result = get_declaration(content)
    origin = result.text.partition(" (")[0]
    assert result.generated == (origin == "generated")
    return origin


def write_png(*items, compress=False, **text):
    info = PngImagePlugin.PngInfo()
    for name, value in (*items, *text.items()):
        info.add_text(name, value, zip=compress)
    return encode_image_file("PNG", face=False, pnginfo=info)


def write_exif(kind="JPEG", **tags):
    block = Image.Exif()
    block.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return encode_image_file(kind, face=False, exif=block)


def write_jpeg_segments(*segments):
    encoded = b"".join(b"\xff\xe1" + struct.pack(">H", len(segment) + 2) + segment for segment in segments)
    return PLAIN_JPEG[:2] + encoded + PLAIN_JPEG[2:]


def write_heic(**options):
    stream = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(stream, **options)
    return stream.getvalue()


def write_gif(packet):
    trailer = b"\1" + bytes(range(255, -1, -1)) + b"\0"
    return encode_image_file("GIF", face=False)[:-1] + b"\x21\xff\x0bXMP DataXMP" + packet + trailer + b";"


def write_video(container_format="mp4", packet=None, **tags):
    stream = io.BytesIO()
    options = {"movflags": "use_metadata_tags"} if tags and container_format == "mp4" else {}
    with av.open(stream, "w", container_format, options=options) as container:
        container.metadata.update(tags)
        track = container.add_stream("mpeg4", 5, width=32, height=32)
        container.mux(track.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32)))))
        container.mux(track.encode())
    if packet:
        box = b"uuid" + bytes.fromhex("be7acfcb97a942e89c71999491e3afac") + packet
        stream.write(struct.pack(">I", len(box) + 4) + box)
    return stream.getvalue()


def write_stealth(signature, payload, kind="PNG", bit_count=None, size=64):
    message = signature + struct.pack(">I", bit_count or 8 * len(payload)) + payload
    bits = np.unpackbits(np.frombuffer(message, np.uint8))
    columns = np.full((size, size, 4), 254, np.uint8)
    channels = slice(0, 3) if b"rgb" in signature else slice(3, 4)
    columns[..., channels] |= np.resize(bits, columns[..., channels].shape)
    stream = io.BytesIO()
    Image.fromarray(columns.transpose(1, 0, 2)).save(stream, kind)
    return stream.getvalue()


def make_tc260_label(label):
    return json.dumps({"Label": label, "ContentProducer": "0011", "ProduceID": "1"})


def make_graph(**nodes):
    """Return ComfyUI's JSON for `nodes`, each a string `Class input=node ...`."""
    graph = {}
    for key, description in nodes.items():
        class_name, *links = description.split()
        inputs = {link.split("=")[0]: [link.split("=")[1], 0] for link in links}
        graph[key] = {"class_type": class_name, "inputs": inputs}
    return json.dumps(graph)


def write_graph(**nodes):
    defaults = {
        "photo": "LoadImage",
        "latent": "EmptyLatentImage",
        "sampler": "KSampler latent_image=latent",
        "result": "VAEDecode samples=sampler",
        "output": "SaveImage images=result",
    }
    return write_png(prompt=make_graph(**defaults | nodes))


def sign_edit(action_name, **properties):
    return sign_manifest(PLAIN_JPEG, [OPENED, {"action": action_name, **properties}], PLAIN_JPEG)


def corrupt_pixels(content):
    return content[:-6] + bytes([content[-6] ^ 1]) + content[-5:]


XMP_SEGMENT = b"http://ns.adobe.com/xap/1.0/\0"
HOSTED_GRAPH = make_graph(model="OpenAIGPTImage1", output="SaveImage images=model")
NOVELAI_EDIT = json.dumps({"request_type": "Img2ImgRequest"})
GENERATED_FILES = {
    "xmp in tEXt": lambda: write_png(("XML:com.adobe.xmp", SOURCE_TYPE_XMP)),
    "xmp raw profile": lambda: write_png(
        ("Raw profile type xmp", f"\nxmp\n{len(SOURCE_TYPE_XMP):8}\n{SOURCE_TYPE_XMP.hex(chr(10), -36)}\n"),
        compress=True,
    ),
    "xmp in first of two chunks": lambda: write_png(
        ("XML:com.adobe.xmp", SOURCE_TYPE_XMP), ("XML:com.adobe.xmp", make_xmp())
    ),
    "xmp in compressed iTXt": lambda: write_png(
        ("XML:com.adobe.xmp", PngImagePlugin.iTXt(SOURCE_TYPE_XMP.decode(), "", "")), compress=True
    ),
    "xmp in first of two segments": lambda: write_jpeg_segments(
        XMP_SEGMENT + SOURCE_TYPE_XMP, XMP_SEGMENT + make_xmp()
    ),
    "extended xmp": lambda: write_jpeg_segments(
        b"http://ns.adobe.com/xmp/extension/\0" + bytes(40) + SOURCE_TYPE_XMP
    ),
    "xmp with trailing bytes": lambda: encode_image_file(face=False, xmp=SOURCE_TYPE_XMP + b"\xff<"),
    "xmp in gif": lambda: write_gif(SOURCE_TYPE_XMP),
    "xmp in tiff": lambda: encode_image_file("TIFF", face=False, tiffinfo={700: SOURCE_TYPE_XMP}),
    "xmp in heic": lambda: write_heic(xmp=SOURCE_TYPE_XMP),
    "xmp in avif": lambda: encode_image_file("AVIF", face=False, xmp=SOURCE_TYPE_XMP),
    "tc260 in xmp": lambda: encode_image_file(
        face=False, xmp=make_xmp(TC260_NAMESPACE, f"<t:AIGC>{make_tc260_label('1')}</t:AIGC>")
    ),
    "tc260 structure": lambda: encode_image_file(
        face=False, xmp=make_xmp(TC260_NAMESPACE, "<t:AIGC><t:Label>1</t:Label></t:AIGC>")
    ),
    "tc260 in png": lambda: write_png(AIGC=make_tc260_label(1)),
    "tc260 in exif": lambda: encode_image_file(
        face=False, exif=make_exif(b'ASCII\0\0\0{"AIGC": %s}' % make_tc260_label("1").encode())
    ),
    "c2pa": lambda: sign_manifest(PLAIN_JPEG, [AI_CREATED]),
    "c2pa in png": lambda: sign_manifest(write_png(), [AI_CREATED], mime_type="image/png"),
    "c2pa template": lambda: sign_manifest(PLAIN_JPEG, [CREATED], templates=[AI_CREATED]),
    "c2pa wildcard template": lambda: sign_manifest(
        PLAIN_JPEG, [CREATED], templates=[AI_CREATED | {"action": "*"}]
    ),
    "c2pa related action": lambda: sign_manifest(PLAIN_JPEG, [CREATED | {"related": [AI_CREATED]}]),
    "c2pa parameter": lambda: sign_manifest(
        PLAIN_JPEG, [CREATED | {"parameters": {"com.adobe.digitalSourceType": TRAINED}}]
    ),
    "c2pa ingredient": lambda: sign_manifest(
        PLAIN_JPEG, [OPENED], PLAIN_JPEG, {"digital_source_type": TRAINED}
    ),
    "c2pa parent": lambda: sign_manifest(PLAIN_JPEG, [OPENED], sign_manifest(PLAIN_JPEG, [AI_CREATED])),
    "c2pa metadata": lambda: sign_manifest(
        PLAIN_JPEG,
        [CREATED],
        assertions=[
            {
                "label": "c2pa.metadata",
                "kind": "Json",
                "data": {
                    "@context": {"Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/"},
                    "Iptc4xmpExt:DigitalSourceType": TRAINED,
                },
            }
        ],
    ),
    "c2pa agent name": lambda: sign_manifest(PLAIN_JPEG, [CREATED | {"softwareAgent": "Dreamina/7.5.0"}]),
    "c2pa generator name": lambda: sign_manifest(PLAIN_JPEG, [CREATED], generator="Dreamina"),
    "comfyui sampler": write_graph,
    "comfyui hosted model": lambda: write_graph(result="GeminiImageNode"),
    "comfyui controlnet": lambda: write_graph(
        pose="ControlNetApply image=photo", sampler="KSampler latent_image=latent positive=pose"
    ),
    "comfyui in webp": lambda: write_exif("WEBP", Model="prompt:" + HOSTED_GRAPH),
    "fooocus in jpeg": lambda: write_exif(
        UserComment='{"steps": 30}', Software="Fork v2", MakerNote="fooocus"
    ),
    "web ui second pass": lambda: write_png(parameters=A1111 + ", Denoising strength: 0.5, Hires upscale: 2"),
    "alpha": lambda: write_stealth(b"stealth_pnginfo", A1111.encode()),
    "alpha in webp": lambda: write_stealth(
        b"stealth_pngcomp", gzip.compress(b'{"Software": "NovelAI"}'), "WEBP"
    ),
    "colour bits": lambda: write_stealth(b"stealth_rgbcomp", gzip.compress(A1111.encode())),
    "software in png": lambda: write_png(Software="Midjourney"),
    "software in exif": lambda: write_exif(Software="Adobe Firefly 4"),
}
GENERATED_VIDEOS = {
    "xmp in mp4": lambda: write_video(packet=SOURCE_TYPE_XMP),
    "tc260 in mp4": lambda: write_video(AIGC=make_tc260_label("1")),
    "tc260 in matroska": lambda: write_video("matroska", AIGC=make_tc260_label("1")),
    "c2pa in mp4": lambda: sign_manifest(write_video(), [AI_CREATED], mime_type="video/mp4"),
    "comfyui in mp4": lambda: write_video(comment=json.dumps({"prompt": HOSTED_GRAPH})),
    "tc260 beside invalid utf-8": lambda: write_video(AIGC=make_tc260_label("1"), title="####").replace(
        b"####", b"\xff" * 4
    ),
}
POSSIBLY_GENERATED_FILES = {
    "tc260 label 2": lambda: write_png(AIGC=make_tc260_label("2")),
    "tc260 label 3": lambda: write_png(AIGC=make_tc260_label("3")),
    "c2pa hash mismatch": lambda: corrupt_pixels(sign_manifest(PLAIN_JPEG, [AI_CREATED])),
    "comfyui outputs disagree": lambda: write_graph(second_output="SaveImage images=photo"),
    "settings in a caption": lambda: write_exif(ImageDescription=A1111),
}
EDITED_FILES = {
    "c2pa enhanced": lambda: sign_edit("c2pa.enhanced", digitalSourceType=TRAINED),
    "c2pa resized": lambda: sign_edit("c2pa.resized", digitalSourceType=TRAINED),
    "c2pa composited": lambda: sign_created(PLAIN_JPEG, "compositedWithTrainedAlgorithmicMedia"),
    "c2pa edit by a generator": lambda: sign_edit("c2pa.edited", softwareAgent="Adobe Firefly"),
    "c2pa wildcard template on a photograph": lambda: sign_manifest(
        PLAIN_JPEG,
        [OPENED, {"action": "c2pa.enhanced"}],
        PLAIN_JPEG,
        templates=[AI_CREATED | {"action": "*"}],
    ),
    "xmp of a placed file": lambda: encode_image_file(
        face=False,
        xmp=make_xmp(
            'xmlns:m="http://ns.adobe.com/xap/1.0/mm/"',
            f'<m:Pantry><r:Description i:DigitalSourceType="{TRAINED}"/></m:Pantry>',
        ),
    ),
    "comfyui img2img": lambda: write_graph(latent="VAEEncode pixels=photo"),
    "comfyui unknown loader": lambda: write_graph(photo="FromClipboard", latent="VAEEncode pixels=photo"),
    "comfyui composite": lambda: write_graph(
        merged="ImageCompositeMasked destination=photo source=result", output="SaveImage images=merged"
    ),
    "comfyui nested image input": lambda: write_graph(result="GeminiNanoBanana2 model.images.image_1=photo"),
    "comfyui hosted edit": lambda: write_graph(result="GeminiImageNode images=photo"),
    "comfyui reference": lambda: write_graph(
        edit="TextEncodeQwenImageEdit image=photo", sampler="KSampler latent_image=latent positive=edit"
    ),
    "web ui img2img": lambda: write_png(parameters=A1111 + ", Denoising strength: 0.2"),
    "web ui inpainting": lambda: write_png(parameters=A1111 + ", Mask blur: 4"),
    "novelai img2img": lambda: write_png(Software="NovelAI", Comment=NOVELAI_EDIT),
    "invokeai inpainting": lambda: write_png(invokeai_metadata='{"generation_mode": "sdxl_inpaint"}'),
    "swarmui img2img": lambda: write_png(parameters='{"sui_image_params": {"initimagecreativity": 0.3}}'),
}
UNDECLARED_FILES = {
    "comfyui unconnected sampler": lambda: write_graph(output="SaveImage images=photo"),
    "comfyui resize": lambda: write_graph(result="FluxKontextImageScale image=photo"),
    "camera": lambda: write_exif(
        Make="Google", Software="HDR+ 1.0", Artist="Sora", ImageDescription="Midjourney"
    ),
    "photo editor": lambda: write_exif(Software="Imagen 24.1"),
    "caption": lambda: write_png(Description="She typed Steps: 20, Sampler: Euler into Stable Diffusion"),
    "unrelated label": lambda: write_png(Comment='{"Label": "1"}', AIGC=make_tc260_label("0")),
    "xmp colour label": lambda: encode_image_file(
        face=False, xmp=make_xmp('xmlns:p="http://ns.adobe.com/xap/1.0/" p:Label="1"')
    ),
    "c2pa camera": lambda: sign_manifest(
        PLAIN_JPEG, [CREATED | {"softwareAgent": "Google"}], generator="Pixel"
    ),
    "video title": lambda: write_video(title="Midjourney"),
    "one pixel": lambda: write_stealth(b"stealth_pnginfo", b"", size=1),
    "text file": lambda: SOURCE_TYPE_XMP,
}
ORIGIN_CASES = [
    pytest.param(write_file, expected, id=name)
    for expected, files in {
        "generated": GENERATED_FILES | GENERATED_VIDEOS,
        "possibly generated": POSSIBLY_GENERATED_FILES,
        "edited with a generator": EDITED_FILES,
        "": UNDECLARED_FILES,
    }.items()
    for name, write_file in files.items()
]


@pytest.mark.parametrize(("write_file", "expected"), ORIGIN_CASES)
def test_declared_origin(write_file, expected):
    assert get_origin(write_file()) == expected


@pytest.mark.parametrize("name", GENERATED_FILES)
def test_pillow_image_declares_what_its_file_does(name, tmp_path):
    content = GENERATED_FILES[name]()
    (tmp_path / "image").write_bytes(content)
    undecoded = Image.open(io.BytesIO(content))
    with Image.open(tmp_path / "image") as decoded:
        decoded.load()
    for item in list_inputs([undecoded, undecoded, decoded]):
        assert get_declaration(item.content) == get_declaration(content)


@pytest.mark.parametrize(
    "name", ["xmp in tEXt", "tc260 in exif", "fooocus in jpeg", "alpha", "comfyui in webp"]
)
def test_copied_pillow_image_keeps_its_declaration(name):
    image = Image.open(io.BytesIO(GENERATED_FILES[name]())).copy()
    assert get_origin(list_inputs([image])[0].content) == "generated"


@pytest.mark.parametrize("name", ["c2pa", "c2pa in png"])
def test_modified_pillow_image_keeps_its_pixels_and_an_unbound_manifest(name):
    image = Image.open(io.BytesIO(GENERATED_FILES[name]()))
    image.putpixel((0, 0), (255, 0, 0))
    content = list_inputs([image])[0].content
    assert Image.open(io.BytesIO(content)).getpixel((0, 0)) == (255, 0, 0)
    assert get_origin(content) == "possibly generated"


def test_pillow_image_ignores_a_replaced_source_file(tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "image.png")
    with Image.open(tmp_path / "image.png") as image:
        image.load()
    (tmp_path / "image.png").write_bytes(write_png(Software="Midjourney"))
    assert get_origin(list_inputs([image])[0].content) == ""


def test_tampered_parent_is_not_reported_as_intact():
    parent = corrupt_pixels(sign_manifest(PLAIN_JPEG, [AI_CREATED]))
    result = get_declaration(sign_manifest(PLAIN_JPEG, [OPENED], parent))
    assert "changed since signing" in result.text and not result.generated


def test_expired_certificate_still_declares_generation(monkeypatch):
    content = sign_manifest(PLAIN_JPEG, [AI_CREATED])
    read_json = c2pa.Reader.json
    expired = {"validation_status": [{"code": "signingCredential.expired"}], "validation_state": "Invalid"}
    monkeypatch.setattr(
        c2pa.Reader, "json", lambda reader: json.dumps(json.loads(read_json(reader)) | expired)
    )
    result = get_declaration(content)
    assert "expired" in result.text and result.generated


def test_c2pa_credits_the_indexed_agent_or_the_signer():
    agents = [{"name": "API"}, {"name": "Painter"}]
    for index, expected in enumerate(["by Tests;", "by Painter;"]):
        content = sign_manifest(
            PLAIN_JPEG, [AI_CREATED | {"softwareAgentIndex": index}], softwareAgents=agents
        )
        assert expected in get_declaration(content).text


def write_long_cycle(node_count=10_000):
    nodes = {str(index): f"SaveImage images={(index + 1) % node_count}" for index in range(node_count)}
    return write_png(prompt=make_graph(**nodes), compress=True)


EXPENSIVE_FILES = {
    "compressed text": lambda: write_png(
        *[(f"key{index}", " " * 10**6) for index in range(60)], compress=True
    ),
    "compressed alpha": lambda: write_stealth(b"stealth_pngcomp", zlib.compress(bytes(10**8), 1), size=2000),
    "alpha length": lambda: write_stealth(b"stealth_pnginfo", b"", bit_count=2**32 - 8),
    "nested json": lambda: write_png(prompt='{"class_type":' * 10**4, comment='{"prompt":' * 10**4),
    "nested xml": lambda: write_png(xmp="<AIGC>x" * 10**4 + "</AIGC>" * 10**4),
    "xml entities": lambda: write_png(xmp='<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'),
    "graph cycle": write_long_cycle,
    "repeated settings": lambda: write_png(parameters="Steps: 1, " * 10**5),
}


@pytest.mark.parametrize("name", EXPENSIVE_FILES)
def test_metadata_cost_is_bounded(name):
    content = EXPENSIVE_FILES[name]()
    tracemalloc.start()
    try:
        start_time = time.process_time()
        assert get_origin(content) == ""
        assert time.process_time() - start_time < 10
        assert tracemalloc.get_traced_memory()[1] < 90 * 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "text", "expected_count"),
    [("xmp", "<a/>" * 60_000, 2), ("comment", "a" * 10**6, 9), ("comment", "", 10_001)],
    ids=["tags", "bytes", "fields"],
)
def test_reading_stops_at_each_field_limit(name, text, expected_count):
    fields = (Field(name, f"{index}{text}") for index in range(20_000))
    assert len(limit_fields(fields)) == expected_count


def test_macos_entries_count_toward_no_archive_limit(monkeypatch):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in ("a.jpg", "b.jpg"):
            archive.writestr(name, b"12")
            archive.writestr(f"__MACOSX/._{name}", b"12345")
    for limit, value in {"MAX_MEMBERS": 2, "MAX_MEMBER_BYTES": 2, "MAX_ARCHIVE_BYTES": 4}.items():
        monkeypatch.setattr(f"red.predict.inputs.{limit}", value)
    assert [item.content for item in expand_archives(list_inputs([stream])) if item.expected] == [
        b"12",
        b"12",
    ]
