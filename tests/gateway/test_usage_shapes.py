"""Holds the providers' shapes to the types of their own SDKs."""

import enum
import typing
from importlib import import_module

import pytest
from pydantic import BaseModel

from gateway.config.sources import LLM
from gateway.metering import shapes
from gateway.metering.meter import Meter
from gateway.metering.tokens import Tokens
from tests.support import llm

# Each type of response, and the members of it that tell what was used.
RESPONSES = {
    "openai.types.chat:ChatCompletion": ["usage", "service_tier"],
    "openai.types:CreateEmbeddingResponse": ["usage"],
    "openai.types:ImagesResponse": ["usage", "svg_usage"],
    "openai.types.audio:Transcription": ["usage"],
    "openai.types.responses:Response": ["usage", "tool_usage", "service_tier"],
    "anthropic.types:Message": ["usage"],
    "anthropic.types.beta:BetaMessage": ["usage"],
    "google.genai.types:GenerateContentResponse": ["usage_metadata"],
    "google.genai.interactions:Interaction": ["usage", "service_tier"],
    "ollama:ChatResponse": ["prompt_eval_count", "eval_count"],
}
# By the SDKs' own descriptions: parts of a total that have its price, and what has no fee.
NO_EXTRA_COST = {
    *("text_tokens", "reasoning_tokens", "thinking_tokens", "initial_input_tokens"),
    *("accepted_prediction_tokens", "rejected_prediction_tokens"),
    *("ephemeral_5m_input_tokens", "ttl_30m_tokens", "web_fetch_requests"),
    *("prompt_tokens_details.image_tokens", "output_tokens_details.image_tokens"),
    *("text", "modality_unspecified"),
    *(
        f"{details}.{modality}"
        for details in (
            *("promptTokensDetails", "toolUsePromptTokensDetails", "cacheTokensDetails"),
            *("input_tokens_by_modality", "tool_use_tokens_by_modality"),
            "cached_tokens_by_modality",
        )
        for modality in ("image", "video", "document")
    ),
    *("auto", "default", "standard", "on_demand", "unspecified", "traffic_type_unspecified"),
}
# So that each part has a total to come out of.
TOTALS = {"prompt_tokens": 50, "completion_tokens": 50, "cache_creation_input_tokens": 10}


def choices(kind):
    """What an annotation allows, with its unions taken apart."""
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if isinstance(kind, enum.EnumType):
        return [each.value for each in kind]
    if typing.get_origin(kind) is typing.Annotated:
        return choices(typing.get_args(kind)[0])
    if typing.get_origin(kind) not in (None, list):
        return [choice for each in typing.get_args(kind) for choice in choices(each)]
    return [kind]


def members(model):
    model.model_rebuild()
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def samples(kind, name):
    """For each count or class of service within the type: its name, and a value with only that."""
    for choice in choices(kind):
        if choice in (int, float):
            yield name, 1000
        elif isinstance(choice, str) and not name.endswith((".type", ".reason")):
            yield f"{name}.{choice.lower()}", choice
        elif typing.get_origin(choice) is list:
            for entry in choices(typing.get_args(choice)[0]):
                yield from entry_samples(entry, name)
        elif isinstance(choice, type) and issubclass(choice, BaseModel):
            for member, inner in members(choice).items():
                for path, value in samples(inner, f"{name}.{member}"):
                    yield path, {member: value}


def entry_samples(entry, name):
    if not (isinstance(entry, type) and issubclass(entry, BaseModel)):
        return
    fields = members(entry)
    label = "modality" if "modality" in fields else "type"
    for kind in [each for each in choices(fields[label]) if isinstance(each, str)]:
        if kind == "message":  # which the usage's own counts sum up
            continue
        for path, value in samples(entry, name):
            if not path.startswith(f"{name}.{label}."):
                shown = path if len(fields) > 2 else f"{name}.{kind.lower()}"
                yield shown, [value | {label: kind}]


def emptied(value):
    """The same sample, with no count and no class of service."""
    if isinstance(value, list):
        return list(map(emptied, value))
    if isinstance(value, dict):
        return {name: each if name == "type" else emptied(each) for name, each in value.items()}
    return None


def reading(document):
    usage = TOTALS | {name: each for name, each in document.get("usage", {}).items() if each}
    usage["iterations"] = [TOTALS | step for step in usage.get("iterations", ())]
    document = document | {"usage": usage}
    meter = Meter([LLM], watches_tools=True)
    meter.begin({"Content-Type": llm.JSON})
    meter.feed(llm.encoded(document))
    meter.end(True)
    return meter.usage(Tokens())


def all_samples():
    for name, reporting in RESPONSES.items():
        module, _, attribute = name.partition(":")
        model = getattr(import_module(module), attribute)
        kinds, fields = members(model), model.model_fields
        assert {each for each in fields if "usage" in each} <= set(reporting), name
        for member in (fields[each].alias or each for each in reporting):
            found = list(samples(kinds[member], member))
            assert found, (name, member)
            yield from ((path, {member: value}) for path, value in found)


def test_each_field_of_usage_is_priced_or_reported_or_known_to_be_free():
    silent = set()
    for path, document in all_samples():
        free = any(path.endswith(f".{name}") for name in NO_EXTRA_COST)
        if not free and reading(document) == reading(emptied(document)):
            silent.add(path)
    assert not silent


def test_each_field_that_is_priced_is_in_an_sdk():
    known = {
        path.removeprefix("usage.").removeprefix("usageMetadata.") for path, _ in all_samples()
    }
    for provider, figures in shapes.SHAPES.items():
        if provider.startswith(("OpenAI", "Anthropic", "Gemini", "Ollama")):
            assert {name for names in figures.values() for name in names} <= known


@pytest.mark.parametrize(
    ("document", "unpriced"),
    [
        ({"usage": {"new_kind_tokens": 1, "other_tokens": 0}}, ["new_kind_tokens"]),
        ({"usage": {"queue_time": 1.5, "cost": 2, "prompt_cache_miss_tokens": 9}}, []),
        ({"usage": {"inference_geo": "us"}}, ["inference_geo=us"]),
        ({"service_tier": "priority"}, ["service_tier=priority"]),
        ({"output": [{"type": "web_search_call"}]}, ["web_search_call"]),
        ({"output": [{"type": "web_search_call"}], "tool_usage": {}}, []),
        ({"output": [{"text": '{"type": "file_search_call"}'}]}, []),
        ({"candidates": [{"groundingMetadata": {"webSearchQueries": []}}]}, ["webSearchQueries"]),
    ],
)
def test_what_has_no_price_is_named(document, unpriced):
    assert reading(document).unpriced == unpriced
