"""Triton's interpreter takes only masks of booleans, but its own `&` can give integers."""

from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _with_boolean_mask(access, position):
    def call(*arguments):
        mask = TensorHandle(arguments[position].data.astype(bool), arguments[position].dtype)
        return access(*arguments[:position], mask, *arguments[position + 1 :])

    return call


def accept_integer_masks():
    InterpreterBuilder.create_masked_load = _with_boolean_mask(InterpreterBuilder.create_masked_load, 2)
    InterpreterBuilder.create_masked_store = _with_boolean_mask(InterpreterBuilder.create_masked_store, 3)
