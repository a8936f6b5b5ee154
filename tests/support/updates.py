"""Updates a live server's weights."""

import base64
import pickle
from contextlib import contextmanager


@contextmanager
def updating(live, **selector):
    live.server.post("/begin_weight_update", **selector)
    yield
    live.server.post("/end_weight_update")


def from_disk(live, folder, **options):
    live.server.post("/update_weights_from_disk", model_path=str(folder), **options)


def send_tensors(live, tensors, **selector):
    """By value. SGLang's own client would send a handle to shared memory."""
    encoded = [base64.b64encode(pickle.dumps(list(tensors.items()))).decode()]
    with updating(live, **selector):
        live.server.post(
            "/update_weights_from_tensor", serialized_named_tensors=encoded, **selector
        )
