"""Our tables of vLLM's arguments, against vLLM's own parser."""

from dataclasses import fields

from vllm import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from app.config.flags import SHORT
from app.config.vllm_argument_tables import FORWARDED_TO_ENGINE
from app.config.vllm_arguments import COMMAND_ONLY, KNOWN, is_switch


def test_every_flag_is_known_and_takes_a_value_if_vllms_does():
    flags = [each for each in make_arg_parser(FlexibleArgumentParser())._actions if each.option_strings]
    assert {each.dest for each in flags} - KNOWN - COMMAND_ONLY == set()
    assert [each.dest for each in flags if (each.nargs == 0) != is_switch(each.dest)] == ["help"]
    short = {name[1:]: each.dest for each in flags for name in each.option_strings if name[1] != "-"}
    assert short.items() <= SHORT.items()


def test_the_engine_has_all_that_is_passed_to_it():
    assert FORWARDED_TO_ENGINE - {field.name for field in fields(EngineArgs)} == set()
