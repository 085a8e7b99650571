"""How each provider reports what a call used. A new provider or field needs only lines here.

A field's name is its path within the usage, with dots. An entry of a list goes by its modality or
type, as in `promptTokensDetails.audio`. A count that is named nowhere here is reported as unpriced.
"""

import re

# The objects that may hold usage: a document itself, or these members of it. Only the provider
# fills them, so nothing that the model writes can pass for usage.
HOLDERS = ("response", "message", "interaction")
USAGE_NAMES = ("usage", "usageMetadata")
MODEL_NAMES = ("model", "modelVersion")
# Members of the holder that are read as if they were within its usage.
BESIDE_USAGE = ("service_tier", "tool_usage", "svg_usage", "prompt_eval_count", "eval_count")
# An event that reports usage has one of these.
CLUES = (b'_tokens"', b'TokenCount"', b'eval_count"')

# For each figure, the fields that add up to it. `input` and `output` include their parts. Servers
# that imitate several providers give one figure in several shapes, so the largest counts.
SHAPES: dict[str, dict[str, list[str]]] = {
    "OpenAI chat": {
        "input": ["prompt_tokens"],
        "output": ["completion_tokens"],
        "total": ["total_tokens"],
        "cached_input": ["prompt_tokens_details.cached_tokens"],
        "cache_write": ["prompt_tokens_details.cache_write_tokens"],
        "audio_input": ["prompt_tokens_details.audio_tokens"],
        "audio_output": ["completion_tokens_details.audio_tokens"],
    },
    "OpenAI Responses and transcriptions": {
        "input": ["input_tokens"],
        "output": ["output_tokens"],
        "cached_input": ["input_tokens_details.cached_tokens"],
        "cache_write": ["input_tokens_details.cache_write_tokens"],
        "audio_input": ["input_token_details.audio_tokens"],
        "searches": ["tool_usage.web_search.num_requests"],
    },
    "Anthropic": {
        "input": ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"],
        "output": ["output_tokens"],
        "cached_input": ["cache_read_input_tokens"],
        "cache_write": ["cache_creation_input_tokens"],
        "cache_write_1h": ["cache_creation.ephemeral_1h_input_tokens"],
        "searches": ["server_tool_use.web_search_requests"],
    },
    "Gemini": {
        "input": ["promptTokenCount", "toolUsePromptTokenCount"],
        "output": ["candidatesTokenCount", "thoughtsTokenCount"],
        "total": ["totalTokenCount"],
        "cached_input": ["cachedContentTokenCount"],
        "audio_input": ["promptTokensDetails.audio", "toolUsePromptTokensDetails.audio"],
        "audio_output": ["candidatesTokensDetails.audio"],
    },
    "Gemini interactions": {
        "input": ["total_input_tokens", "total_tool_use_tokens"],
        "output": ["total_output_tokens", "total_thought_tokens"],
        "cached_input": ["total_cached_tokens"],
        "audio_input": ["input_tokens_by_modality.audio", "tool_use_tokens_by_modality.audio"],
        "audio_output": ["output_tokens_by_modality.audio"],
        "searches": ["grounding_tool_count.google_search"],
    },
    "Ollama": {"input": ["prompt_eval_count"], "output": ["eval_count"]},
    "DeepSeek": {"cached_input": ["prompt_cache_hit_tokens"]},
    "Moonshot and Together": {"cached_input": ["cached_tokens"]},
}

# Counts that add nothing to the bill: parts of a figure that have its price, and what is free.
NO_EXTRA_COST = re.compile(
    r"""
    (.*\.)?(text|reasoning|thinking|(accepted|rejected)_prediction)_tokens
    | prompt_tokens_details\.image_tokens | output_tokens_details\.image_tokens
    | .*\.(ephemeral_5m_input|ttl_30m)_tokens | prompt_cache_miss_tokens
    | server_tool_use\.web_fetch_requests | initial_input_tokens
    | (prompt|toolUsePrompt|cache)TokensDetails\.(text|image|video|document|modality_unspecified)
    | (input|tool_use|cached)_tokens_by_modality\.(text|image|video|document)
    | (candidatesTokensDetails|output_tokens_by_modality)\.(text|modality_unspecified)
    | \w*_time | cost | cost_details\..*
    """,
    re.VERBOSE,
)

# Fields that name a class of service, and the classes that have the listed price.
SERVICE_FIELDS = ("service_tier", "serviceTier", "trafficType", "speed", "inference_geo")
USUAL_SERVICE = re.compile(r"|auto|default|standard|on_demand|global|not_available|\w*unspecified")

# A list's entry has its name in one of the first, and its count in one of the second.
ENTRY_NAMES = ("modality", "type")
ENTRY_COUNTS = ("tokenCount", "tokens", "count")

# Tools with a fee that usage may leave out, as a response shows them: by a clue that is quick to
# look for, and then each by its name.
TOOL_MARKS = {
    b'_call"': ("web_search_call", "file_search_call", "code_interpreter_call"),
    b'"webSearchQueries"': ("webSearchQueries",),
}
# A tool, and the member that gives its count if the provider does report it.
COUNTED_TOOLS = {"web_search_call": "tool_usage"}

# Events by their type. After the last kind, usage is final even if the stream is cut.
FIRST_EVENT = "message_start"
UPDATING_EVENT = "message_delta"  # which need not repeat what the first one said
LAST_EVENTS = (UPDATING_EVENT, "response.completed", "response.incomplete", "interaction.completed")

# Paths that count a prompt's tokens, in lower case.
COUNTING_PATH = re.compile(r"(?:/messages/count_tokens|/responses/input_tokens|:counttokens)/?\Z")
