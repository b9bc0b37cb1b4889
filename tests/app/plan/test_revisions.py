"""`revision`, `download_dir` and `tokenizer`, through the hub's real client."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import pytest
import transformers
from tokenizers import Tokenizer, models

from app.config.server import ServerConfig
from app.config.vllm_arguments import parse_server_config
from app.main import build
from app.plan.plan import make_plan, plan_to_start
from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.tokenizer import load_tokenizer
from engine.model.spec import Runtime
from engine.native.loading import load_decoder
from engine.vllm.arguments import engine_arguments
from tests.support.folders import LLAMA, folder_of, refusal
from tests.support.gguf_files import write_gguf
from tests.support.hub import Hub
from tests.support.server import ROOT

BRANCH = "refs/pr/1"


class Branches(Hub):
    """Its files are on one branch, and it has no `main`."""

    def __init__(self, files):
        super().__init__({})
        plain = self.RequestHandlerClass

        class Handler(plain):
            def do_GET(self):
                self.path = unquote(self.path).replace(BRANCH, "branch")
                # The client asks for a revision's commit, and then for that commit's files.
                if re.search("/main|/api/models/maker/model(\\?|$)", self.path):
                    return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
                return super().do_GET()

            do_HEAD = do_POST = do_GET

        self.files, self.RequestHandlerClass = files, Handler


@pytest.fixture
def repository(tiny, tmp_path, monkeypatch):
    server = Branches({file.name: file.read_bytes() for file in Path(tiny()).iterdir()})
    with server.in_use(monkeypatch, tmp_path / "usual"):
        yield server


def test_a_revision_is_planned_and_loaded_in_the_download_dir(repository, tiny, tmp_path):
    assert "was not found" in refusal("maker/model", download_dir=str(tmp_path / "other"))
    args = {"model": "maker/model", "revision": BRANCH, "download_dir": str(tmp_path / "kept")}
    resolved = plan_to_start(parse_server_config(args)).resolved
    assert resolved.served_model_name == "maker/model"
    with hub.download_to(args["download_dir"]):
        load_decoder(resolved.spec, Runtime(cpu_kernels=False))
    assert not (tmp_path / "usual").exists()

    # A worker has only the spec and its supervisor's environment, and here not even the hub.
    ingress = build(args)._bound_deployment
    target, router = (each._bound_deployment for each in ingress.init_args[-2:])
    environment = target.ray_actor_options["runtime_env"]
    assert router.init_args[-1]._bound_deployment.ray_actor_options["runtime_env"] == environment
    find = "import sys; from engine.loader import hub; print(hub.cached(sys.argv[1], 'model.safetensors'))"
    found = subprocess.check_output(
        [sys.executable, "-c", find, resolved.spec.name],
        env=os.environ | environment["env_vars"] | {"HF_HUB_OFFLINE": "1"},
        cwd=ROOT,
        text=True,
    )
    assert Path(found.strip()).read_bytes() == Path(tiny(), "model.safetensors").read_bytes()

    vllm = make_plan(parse_server_config(args | {"backend": "vllm"})).resolved
    given = engine_arguments(vllm.spec, vllm.runtime, 1, 0, 4, {"speculative_config": {"method": "mtp"}})
    assert (given["model"], given["revision"]) == ("maker/model", BRANCH)
    assert given["speculative_config"]["revision"] == BRANCH


def test_a_gguf_file_at_a_revision(repository, tiny, tmp_path, monkeypatch):
    repository.files = {"m-Q8_0.gguf": Path(write_gguf(tmp_path / "m.gguf", tiny())).read_bytes()}
    config = ServerConfig(model="maker/model:Q8_0", revision=BRANCH, download_dir=str(tmp_path / "kept"))
    spec = make_plan(config).resolved.spec
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", config.download_dir)  # as in a worker
    load_decoder(spec, Runtime(cpu_kernels=False))
    assert [file.name for file in (tmp_path / "kept").rglob("*.gguf")] == ["m-Q8_0.gguf"]
    assert not (tmp_path / "usual").exists()


def test_a_folder_has_no_revisions_but_may_have_an_at_sign(tmp_path):
    name = folder_of(tmp_path / "model@v2", LLAMA)
    assert "A revision is for a name on the hub" in refusal(name, revision="v2")
    vllm = make_plan(ServerConfig(model=name, backend="vllm")).resolved
    assert engine_arguments(vllm.spec, vllm.runtime, 1, 0, 4, {})["model"] == name


def words(folder, count):
    vocabulary = {f"w{index}": index for index in range(count)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "w0"))
    transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token="w1").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("backend", ["native", "vllm"])
def test_another_tokenizer_for_a_model_that_has_none(tmp_path, backend):
    name = folder_of(tmp_path / "model", LLAMA | {"vocab_size": 64}, tokenizer=False)
    config = ServerConfig(model=name, backend=backend, tokenizer=words(tmp_path / "words", 50))
    resolved = make_plan(config).resolved
    assert resolved.tokenizer().encode("w7").ids == [7]
    assert (resolved.spec.vocab_size, resolved.spec.eos_token_ids) == (50, {1})
    assert len(load_tokenizer(resolved.spec.name, False, resolved.spec.tokenizer)) == 50
    with pytest.raises(ConfigError, match=r"has 99 tokens, but .* has only 64"):
        make_plan(config.model_copy(update={"tokenizer": words(tmp_path / "more", 99)}))


def test_a_tokenizer_at_a_revision_of_its_own(repository, tmp_path):
    name = folder_of(tmp_path / "model", LLAMA, tokenizer=False)
    config = ServerConfig(model=name, tokenizer="maker/model", tokenizer_revision=BRANCH)
    assert make_plan(config).resolved.spec.tokenizer == f"maker/model@{BRANCH}"


def test_a_mirror_that_cannot_list_the_commit_that_it_names_still_supplies_the_files(monkeypatch, tmp_path):
    files = {"config.json": b"{}", "model-1.safetensors": b"1", "model-2.safetensors": b"2", "x.onnx": b"3"}
    with Hub(files, stale=True).in_use(monkeypatch, tmp_path):
        folder = hub.locate("maker/model", hub.DESCRIPTION + hub.WEIGHTS)
    del files["x.onnx"]
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files
