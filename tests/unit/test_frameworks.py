"""What frameworks, their launchers and their caches are told, or are found to hold."""

import json

import pytest

from vramq.broker.model.hosts import Card
from vramq.gpu_worker.agent import model_cache
from vramq.gpu_worker.worker import variables
from vramq.submission import pitfalls
from vramq.submission.job_requests import RequestBuilder

CARD = Card(uuid="GPU-1", index=0, model="Card", capacity_mb=24000)
OLD_JAX, NEW_JAX = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


OUR_LIMIT = {"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.2500"}
FOR_THE_SHIM = {"VRAMQ_TORCH_FRACTION": "0.2500"}


@pytest.mark.parametrize(
    ("vram_mb", "given", "expected"),
    [
        (6640, {}, OUR_LIMIT | FOR_THE_SHIM),
        (6640, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, OUR_LIMIT | FOR_THE_SHIM),
        (6640, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, FOR_THE_SHIM),
        (6640, {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.9"}, {}),
        (6640, {"VRAMQ_TORCH_FRACTION": "1"}, {}),
        (24000, {}, {}),
    ],
)
def test_pytorch_is_capped_but_never_in_the_variable_that_old_versions_read(
    vram_mb, given, expected
):
    found = variables.vram_caps(vram_mb, CARD, given)
    assert {name: value for name, value in found.items() if "TORCH" in name} == expected


def test_an_interactive_job_keeps_the_callers_own_settings_beside_its_caps():
    caps = variables.vram_caps(6640, CARD, {})
    of_job = caps | {"VRAMQ_CAPS": json.dumps(caps), "PYTHONPATH": "/shim"}
    own = {"PYTHONPATH": "/mine", "PYTORCH_ALLOC_CONF": "expandable_segments:True", NEW_JAX: "0.1"}
    env = variables.for_terminal(own, of_job)
    assert env.items() >= (own | FOR_THE_SHIM | {"PYTHONPATH": "/shim:/mine"}).items()
    assert OLD_JAX not in env


@pytest.mark.parametrize(
    ("inherited", "own", "expected"),
    [
        ({}, {}, {OLD_JAX: "0.2500"}),
        ({NEW_JAX: "0.1"}, {}, {NEW_JAX: "0.1"}),
        ({OLD_JAX: "0.1"}, {NEW_JAX: "0.2"}, {NEW_JAX: "0.2"}),
    ],
)
def test_jax_gets_one_spelling_of_its_fraction(inherited, own, expected):
    given = variables.inheritable(inherited, own) | own
    env = variables.vram_caps(6640, CARD, given) | given
    assert {name: env[name] for name in env.keys() & {OLD_JAX, NEW_JAX}} == expected


@pytest.mark.parametrize(
    ("vram_mb", "card", "fraction"),
    [
        (6000, CARD, "0.25"),
        (24000, CARD, "0.952"),
        (6000, CARD.model_copy(update={"cuda_total_mb": 30000}), "0.2"),
    ],
)
def test_vllms_fraction_is_of_cudas_total_and_leaves_room_to_start(vram_mb, card, fraction):
    assert variables.fractions(vram_mb, card)["VRAMQ_VRAM_FRACTION"] == fraction


def warnings_for(line, folder, **options):
    options |= {"force": True, "cwd": folder, "env": {"HF_HOME": str(folder)}}
    return [*pitfalls.launcher_mistakes(RequestBuilder().build(line.split(), options))]


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("deepspeed --num_gpus 2 t.py", "gives deepspeed --num_gpus"),
        ("deepspeed --include=localhost:1 t.py", "gives deepspeed --include"),
        ("deepspeed -e localhost:1 t.py", "gives deepspeed -e"),
        ("deepspeed --num_nodes 2 t.py", "gives deepspeed --num_nodes"),
        ("deepspeed --num_gpus 8 $SCRIPT", "gives deepspeed --num_gpus"),
        ("deepspeed --num_gpus 2 --no_python ./train", "gives deepspeed --num_gpus"),
        ("env python -m deepspeed.launcher.runner --master_port 1 -i a:0 t.py", "deepspeed -i"),
        ('accelerate launch --gpu_ids=0,1 "$@"', "gives accelerate --gpu_ids"),
        ("accelerate-launch --gpu_ids $GPUS t.py", "gives accelerate --gpu_ids"),
        ("env A=1 deepspeed t.py", "--master_port $MASTER_PORT"),
        ("accelerate launch --gpu_ids 0,1 t.py", "gives accelerate --gpu_ids"),
        ("env CUDA_VISIBLE_DEVICES=1 python t.py", "sets CUDA_VISIBLE_DEVICES"),
    ],
)
def test_an_option_that_undoes_the_pinning_or_the_port_is_warned_of(tmp_path, line, warning):
    [found] = warnings_for(line, tmp_path)
    assert warning in found


@pytest.mark.parametrize(
    "line",
    [
        "deepspeed --num_nodes 1 t.py --num_gpus 2 --include x",
        "python t.py --deepspeed ds.json --num_gpus 2",
        "accelerate launch --gpu_ids all t.py --gpu_ids 1",
        "pip install deepspeed --upgrade",
        "env conda run -n deepspeed --live-stream python t.py",
        "python t.py --deepspeed $CONFIG",
        "echo Using CUDA_VISIBLE_DEVICES=0",
    ],
)
def test_other_commands_are_not(tmp_path, line):
    assert warnings_for(line, tmp_path) == []


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (b"gpu_ids: 0,1\n", 1),
        (b"\xef\xbb\xbfgpu_ids: '0'\r\n", 1),
        (b'{\n  "gpu_ids": "2"\n}', 1),
        (b"gpu_ids:   all\r\n", 0),
        (b"gpu_ids:\nmixed_precision: bf16\n", 0),
        (b"# gpu_ids: 1\n", 0),
    ],
)
def test_accelerates_own_config_is_read(tmp_path, text, count):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_bytes(text)
    assert len(warnings_for("accelerate launch t.py", tmp_path)) == count
    assert warnings_for("accelerate launch --gpu_ids all t.py", tmp_path) == []


@pytest.mark.parametrize(
    "line", ["bash run.sh", "sh -c . env.sh && cd . && bash run.sh", "sh ./run"]
)
def test_a_shell_script_is_read_without_its_comments(tmp_path, line):
    lines = ["# CUDA_VISIBLE_DEVICES=0", "deepspeed --master_port 1 \\", "--num_gpus=4 t.py"]
    (tmp_path / line.split()[-1]).write_text("\n".join(lines))
    [found] = warnings_for(line, tmp_path)
    assert "gives deepspeed --num_gpus" in found


CACHES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}


def download(cache, *paths):
    for path in paths:
        (cache / "models--org--tiny" / path).parent.mkdir(parents=True, exist_ok=True)
        (cache / "models--org--tiny" / path).touch()


@pytest.mark.parametrize("place", range(len(CACHES)), ids=CACHES)
def test_the_first_variable_that_is_set_names_the_cache(tmp_path, monkeypatch, place):
    for n, name in enumerate(CACHES):
        monkeypatch.setenv(name, str(tmp_path / name) if n >= place else "")
    name, below = [*CACHES.items()][place]
    download(tmp_path / name / below, "snapshots/abc/weights")
    assert model_cache.held([]) == ["org/tiny"]


def test_a_model_is_held_only_once_its_download_is_complete(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    download(tmp_path, "snapshots/abc/config.json", "blobs/123.incomplete")
    assert model_cache.held([]) == []
    download(tmp_path, "trees/abc.json")
    assert model_cache.held([]) == []
    listing = {"files": {"config.json": {}, "parts/weights": {}}}
    (tmp_path / "models--org--tiny/trees/abc.json").write_text(json.dumps(listing))
    assert model_cache.held([]) == []
    download(tmp_path, "snapshots/abc/parts/weights")
    assert model_cache.held([]) == ["org/tiny"]
