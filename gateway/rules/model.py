"""The model that a call to an LLM names: the one that is priced, counted by and tested."""

import re

from gateway.config.sources import MODEL
from gateway.http.body import CONTAINER, NO_BODY, NULL
from gateway.http.errors import ClientError
from gateway.identity.caller import Caller
from gateway.rules.readings import normalise

# Gemini's and Azure's. They go by the path, whatever the body says.
_IN_PATH = re.compile(r"/(?:tuned)?models/([^/]+):\w+$|/deployments/([^/]+)/")


def model_of(caller: Caller) -> str:
    """In lower case, and empty if it names none. Raises HttpError if the body is unclear."""
    if in_path := _IN_PATH.search(normalise(caller.request.path)):
        return in_path[1] or in_path[2]
    named = (caller.body or NO_BODY).values(MODEL)
    if len(named) > 1:
        raise ClientError("the model is named twice; send it once")
    return named[0] if named and not named[0].startswith((NULL, CONTAINER)) else ""
