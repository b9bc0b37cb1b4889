"""Naming a GGUF model, and what is refused before anything starts."""

import shutil
import struct
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch

from app.chat.template_runner import render
from app.config.server import ServerConfig
from app.launch.serve_config import serve_config
from app.plan.plan import plan_to_start
from engine.loader import hub
from engine.loader.checkpoint import download_weights
from engine.loader.gguf.discovery import ModelFile, find_parts
from engine.loader.tensor_files import open_tensors
from tests.support.folders import dry_run, refusal
from tests.support.gguf_files import write_gguf
from tests.support.hub import Hub

HEAD = "lm_head.weight", (258, 64)


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", tiny(), {"": "Q8_0"})


def test_a_file_brings_its_template_and_sampling_defaults(tiny, tmp_path):
    stated = {"tokenizer.chat_template": "{{ bos_token }}", "tokenizer.chat_template.tool_use": "{{ tools }}"}
    stated |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.mirostat": 1}
    chat = plan_to_start(
        ServerConfig(model=write_gguf(tmp_path / "a.gguf", tiny(), None, stated))
    ).chat_format
    assert chat.templates == {"default": "{{ bos_token }}", "tool_use": "{{ tools }}"}
    assert chat.special_tokens["bos_token"] == "<s>"
    assert chat.sampling_defaults == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize("override", [None, "Q: {{ messages[0].content }}"])
def test_a_chat_begins_with_bos_though_its_template_leaves_that_to_the_tokenizer(tiny, tmp_path, override):
    stated = {"tokenizer.chat_template": "{{ messages[0].content }}", "tokenizer.ggml.add_bos_token": True}
    name = write_gguf(tmp_path / "a.gguf", tiny(), None, stated)
    chat = plan_to_start(ServerConfig(model=name, chat_template=override)).chat_format
    text = render(chat.templates["default"], [{"role": "user", "content": "Hi"}], chat.special_tokens)
    assert text == ("<s>Q: Hi" if override else "<s>Hi")


@pytest.mark.parametrize("name", ["model.GGUF", "sha256-1f", "eagle3-lookalike.gguf"])
def test_a_file_is_a_target_and_a_draft_whatever_its_name(file, tmp_path, monkeypatch, name):
    shutil.copy(file, tmp_path / name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    plan = dry_run(name, speculative_config={"model": f"~/{name}"})
    assert (plan["model"], plan["backend"], plan["dtype"]) == (str(tmp_path / name), "native", "bfloat16")
    assert plan["proposers"][0]["method"] == "draft_model"


def test_a_folder_holds_one_model_or_is_asked_for_a_quant(tiny, file, tmp_path):
    shutil.copy(file, tmp_path)
    (tmp_path / "mmproj-F16.gguf").touch()
    assert dry_run(str(tmp_path))["dtype"] == "bfloat16"
    write_gguf(tmp_path / "tiny.f32.gguf", tiny())
    assert "several GGUF files. Add one of these after a colon: Q8_0, f32." in refusal(str(tmp_path))
    assert dry_run(f"{tmp_path}:F32")["dtype"] == "float32"
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)  # an original comes before its copies
    assert dry_run(str(tmp_path))["dtype"] == "float32"


def test_any_part_of_a_split_file_stands_for_all(tiny, tmp_path):
    write_gguf(tmp_path / "tiny.gguf", tiny(), split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    (link := tmp_path / "links").mkdir()
    for part in (first, second, third):  # as in the hub's cache
        (link / part.name).symlink_to(part)
    named = serve_config(str(link / second.name), {}, None, None)["applications"][0]["args"]["model"]
    assert dry_run(named)["backend"] == "native"
    ours, theirs = (open_tensors(name, torch.float32) for name in (named, tiny()))
    for asked in (HEAD, ("model.norm.weight", (64,))):
        assert torch.equal(ours.read(*asked), theirs.read(*asked))
    third.rename(tmp_path / "renamed.gguf")
    assert f"split into 3 files, and {third} is missing" in refusal(str(first))
    assert "split into 3 files, but its name stands for 1" in refusal(str(tmp_path / "renamed.gguf"))


@pytest.fixture
def repository(file, tmp_path, monkeypatch):
    whole = Path(file).read_bytes()
    files = {
        "m-Q4_K_M.gguf": whole,
        "m-UD-Q4_K_XL.gguf": whole,
        "m-Q2_K.gguf": whole[:-9],
        "config.json": b"{}",
    }
    server = Hub(files | {"mmproj-m-F16.gguf": b"GGUF"})
    with server.in_use(monkeypatch, tmp_path):
        yield server


def test_only_the_named_quant_is_downloaded_and_then_serves_offline(repository, file, tmp_path, monkeypatch):
    assert dry_run("maker/model") | {"model": ""} == dry_run("maker/model:q4_k_xl") | {"model": ""}
    assert "no Q6_K file. Add one of these after a colon: Q2_K, Q4_K_M, UD-Q4_K_XL." in refusal(
        "maker/model:Q6_K"
    )
    assert "maker/model/m-Q2_K.gguf is cut short" in refusal("maker/model:Q2_K")
    assert "the hub did not supply it" in refusal("maker/other:Q8_0")
    assert not list(tmp_path.rglob("*.gguf"))

    download_weights("maker/model:Q4_K_M")
    assert [each.name for each in tmp_path.rglob("*.gguf")] == ["m-Q4_K_M.gguf"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.listing.cache_clear()
    assert plan_to_start(ServerConfig(model="maker/model:Q4_K_M")).json()["backend"] == "native"
    assert torch.equal(*(open_tensors(name, torch.float32).read(*HEAD) for name in ("maker/model", file)))
    assert "has no Q2_K file in the cache" in refusal("maker/model:Q2_K")


@pytest.mark.parametrize("own", ["m-Q8_0.gguf", "Big-Eagle-MTP-Q8_0.gguf"])
def test_companion_files_never_make_a_quant_ambiguous(tmp_path, own):
    kinds = ("dspark", "mtp", "dflash", "DFlash2", "eagle", "eagle3", "mmproj", "draft")
    files = [name for kind in kinds for name in (f"{kind}-{own}", own.replace("Q8", f"{kind}-Q8"))]
    (tmp_path / "MTP").mkdir()
    for name in (own, *files, f"MTP/{own}", "imatrix.gguf", "dspark-m-Q4_K_M.gguf"):
        (tmp_path / name).touch()
    for quant, chosen in [(":Q8_0", own), ("", own), (f":dspark-{own}", f"dspark-{own}")]:
        assert find_parts(f"{tmp_path}{quant}") == [ModelFile(str(tmp_path / chosen))]
    assert "has no Q4_K_M file" in refusal(f"{tmp_path}:Q4_K_M")
    (tmp_path / own.replace("Q8", "v2-Q8")).touch()
    assert "has several Q8_0 files" in refusal(f"{tmp_path}:Q8_0")


@pytest.mark.parametrize(("file", "quant"), [("config.json", ""), ("m-Q8_0.gguf", ":Q8_0")])
def test_a_gated_model_says_how_to_get_it(tiny, tmp_path, monkeypatch, file, quant):
    with Hub({file: b"{}" * 20}, gated=True).in_use(monkeypatch, tmp_path) as server:
        name = f"maker/model{quant}"
        for line in (refusal(name), refusal(tiny(), speculative_config={"model": name})):
            assert f"is gated. Accept its terms at {server.url}/maker/model, and set HF_TOKEN" in line


def _with_type(whole, number):
    at = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    return whole[:at] + struct.pack("<I", number) + whole[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: b"", "is cut short: it ends inside its header, after 0 bytes"),
        (lambda whole: whole[:2000], "is cut short: it ends inside its header, after 2,000 bytes"),
        (lambda whole: whole[:-100], "bytes, and its tensors need"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda whole: b"<!DOCTYPE html>", "is not a GGUF file: it begins with b'<!DOCTYPE html>'"),
        (lambda whole: b"GGUF\x09" + whole[5:], "has the unknown GGUF version 9"),
        (lambda whole: _with_type(whole, 200), "holds token_embd.weight in the unknown tensor type 200"),
    ],
)
def test_a_damaged_file_is_refused_as_target_and_as_draft(file, tmp_path, damage, cause):
    (path := tmp_path / "damaged.gguf").write_bytes(damage(Path(file).read_bytes()))
    assert cause in refusal(str(path))
    assert cause in refusal(file, speculative_config={"model": str(path)})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"endianess": gguf.GGUFEndian.BIG}, "is big-endian"),
        ({"metadata": {"general.architecture": "rwkv7"}}, "the unknown architecture rwkv7. These are read: "),
        ({"metadata": {"general.type": "adapter"}}, "of the type adapter, not a model"),
        ({"metadata": {"llama.block_count": None}}, "lacks llama.block_count"),
        ({"metadata": {"llama.block_count": "two"}}, "has a value that makes no sense"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "the unknown pre-tokenizer new"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "no pre-tokenizer"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "a tokenizer of the unknown kind t5"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lack the tensor blk.1.ffn_up.weight"),
        ({"tensors": {"output_norm.weight": None}}, "lack the tensor output_norm.weight"),
        ({"tensors": {"blk.0.attn_k.weight": np.ones((3, 64), "f")}}, "attn_k.weight has the shape (3, 64)"),
        ({"tensors": {"blk.0.attn_k.scale": np.ones(1, "f")}}, "blk.0.attn_k.scale, whose use is unknown"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_and_not_passed_to_vllm(tiny, tmp_path, changes, cause):
    line = refusal(write_gguf(tmp_path / "model.gguf", tiny(), **changes))
    assert cause in line and "vLLM" not in line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"backend": "vllm"}, "only the native backend reads, but the backend is vllm"),
        ({"engine_args": {"seed": 1}}, "only the native backend reads, but engine_args is for vLLM"),
        ({"tensor_parallel_size": 3}, "tensor_parallel_size 3 does not divide"),
        ({"speculative_config": {"method": "mtp"}}, "from which no MTP layer is read"),
    ],
)
def test_settings_that_a_file_cannot_have(file, flags, cause):
    assert cause in refusal(file, **flags)


def test_a_file_that_is_not_there(tmp_path):
    assert "there is no such file" in refusal(str(tmp_path / "absent.gguf"))
