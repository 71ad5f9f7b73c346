"""Runs a model for a few steps, to compare it before and after `patch`."""

import torch

from models import inputs_for


def logits(model, inputs=None, steps=4, **options):
    """Of the prompt's last token, and then of each decoding step."""
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(
        model.generate(**inputs or inputs_for(), max_new_tokens=steps, **options).logits
    )


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
