"""The argument by which `check` and `bench` choose their cases."""

import argparse
import re


def regular_expression(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"it is no regular expression: {error}") from None
