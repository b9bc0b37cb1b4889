import base64
import json
import shutil

import pytest
import sentencepiece
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from engine.errors import ConfigError
from engine.loader.tokenizer import load_tokenizer
from tests.support.folders import LLAMA, MISTRAL_DATA, folder_of

TEXT = "The capital of Peru is Lima.\nIt has 10,000,000 people, 雪 and a 🦊."
CHAT = [{"role": "user", "content": TEXT}]
MISTRAL = {"model_type": "mistral"}


def write_tekken(path):
    """A real one, cut down to its first tokens."""
    tekken = json.loads((MISTRAL_DATA / "tekken_240718.json").read_text())
    tekken["config"] |= {"default_vocab_size": 4000, "num_vocab_tokens": 3000}
    path.write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:3000]}))


@pytest.mark.parametrize("config", [LLAMA, MISTRAL])
def test_a_folder_whose_only_tokenizer_file_is_sentencepieces(tmp_path, config):
    name = folder_of(tmp_path, config, tokenizer=False)
    file = shutil.copy(MISTRAL_DATA / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    tokenizer, own = load_tokenizer(name), sentencepiece.SentencePieceProcessor(model_file=str(file))
    assert tokenizer.backend_tokenizer.encode(TEXT).ids == own.encode(TEXT, add_bos=True)
    assert tokenizer.eos_token_id == own.eos_id()


@pytest.mark.parametrize(
    ("file", "files"),
    [
        ("tekken.json", {"config": MISTRAL}),
        ("tekken.json", {"config": None, "params": {"dim": 64}}),
        ("tokenizer.model.v3", {"config": None, "params": {"dim": 64}}),
    ],
)
def test_mistrals_own_files_give_its_own_tokens_for_text_and_chats(tmp_path, file, files):
    name = folder_of(tmp_path, tokenizer=False, **files)
    if file == "tekken.json":
        write_tekken(tmp_path / file)
    else:
        shutil.copy(MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3", tmp_path / file)
    tokenizer, own = load_tokenizer(name), MistralTokenizer.from_file(tmp_path / file)
    plain = own.instruct_tokenizer.tokenizer
    assert tokenizer.backend_tokenizer.encode(TEXT).ids == plain.encode(TEXT, bos=True, eos=False)
    assert tokenizer.eos_token_id == plain.eos_id
    chat = own.encode_chat_completion(ChatCompletionRequest(messages=CHAT)).tokens
    assert tokenizer.apply_chat_template(CHAT, return_dict=False) == chat


def test_beside_tekken_the_usual_files_are_used(tmp_path):
    name = folder_of(tmp_path, MISTRAL)
    write_tekken(tmp_path / "tekken.json")
    assert load_tokenizer(name).backend_tokenizer.get_vocab_size() == 258


def test_a_template_that_is_kept_for_the_processor(tmp_path):
    name = folder_of(tmp_path, LLAMA, chat_template={"chat_template": "{{ messages[0].content }}!"})
    assert load_tokenizer(name).apply_chat_template(CHAT, tokenize=False) == TEXT + "!"


_OWN_CODE = """
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = 260

    def __init__(self, vocab_file, **options):
        self.vocab_file, ranks = vocab_file, load_tiktoken_bpe(vocab_file)
        special, pattern = {"[EOS]": 259, "[BOS]": 258}, "[0-9]|[^0-9]+"
        self.model = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        super().__init__(**options)

    def get_vocab(self):
        return {"[BOS]": 258, "[EOS]": 259}
"""


def test_a_tiktoken_tokenizer_in_the_models_own_code_keeps_its_way_of_splitting(tmp_path):
    settings = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "eos_token": "[EOS]"}
    name = folder_of(tmp_path, LLAMA, tokenizer=False, tokenizer_config=settings)
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b"12"]
    lines = [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces)]
    (tmp_path / "tiktoken.model").write_text("\n".join(lines))
    (tmp_path / "own.py").write_text(_OWN_CODE)
    with pytest.raises(ConfigError, match="Set trust_remote_code"):
        load_tokenizer(name)
    tokenizer = load_tokenizer(name, trust_remote_code=True)
    assert tokenizer.backend_tokenizer.encode("[BOS]ab12").ids == [258, 256, *b"12"]
    assert tokenizer.eos_token_id == 259


@pytest.mark.parametrize("file", [None, "tokenizer.json", "tokenizer.model", "tekken.json"])
def test_a_missing_or_damaged_tokenizer_gets_one_line(tmp_path, file):
    name = folder_of(tmp_path, LLAMA, tokenizer=False)
    if file:
        (tmp_path / file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ConfigError, match="cannot be loaded" if file else "no tokenizer files") as refusal:
        load_tokenizer(name)
    assert "\n" not in str(refusal.value)
