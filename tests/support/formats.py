"""What models write for each of SGLang's parsers: a turn's reasoning, and its tool calls."""

# ruff: noqa: RUF001

import json
from functools import partial

TYPES = {"path": "string", "content": "string", "line": "integer", "flags": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in ("write", "look")]


def form(call, argument="", around="{}", between=""):
    """A function from (name, arguments) pairs to text. `call` and `argument` are templates."""

    def one(number, name, arguments, escaped):
        dumps = partial(json.dumps, ensure_ascii=escaped)
        fields = (
            {"key": key, "type": TYPES[key], "json": dumps(value), "python": repr(value)}
            | {"value": value if isinstance(value, str) else dumps(value)}
            | {"string": dumps(isinstance(value, str))}
            for key, value in arguments.items()
        )
        listed = "".join(argument.format(**own) for own in fields).removesuffix(",")
        return call.format(number=number, name=name, json=dumps(arguments), arguments=listed)

    def write(calls, escaped):
        return around.format(between.join(one(n, *own, escaped) for n, own in enumerate(calls)))

    return write


def invokes(prefix, block):
    """DeepSeek's markup since V3.2, and its relatives."""
    return form(
        f'<{prefix}invoke name="{{name}}">\n{{arguments}}</{prefix}invoke>\n',
        f'<{prefix}parameter name="{{key}}" string="{{string}}">{{value}}</{prefix}parameter>\n',
        f"<{prefix}{block}>\n{{}}</{prefix}{block}>",
    )


OBJECT = '{{"name": "{name}", "arguments": {json}}}'
PAIR = "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
PARAMETER = '<parameter name="{key}">{value}</parameter>'
DEEPSEEK = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"
MINIMAX = "]<]minimax[>["
QWEN = form(f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n")
QWEN_CODER = form(
    "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    "<parameter={key}>\n{value}\n</parameter>\n",
    between="\n",
)
GLM = form("<tool_call>{name}\n{arguments}</tool_call>", f"{PAIR}\n", between="\n")
GLM47 = form("<tool_call>{name}{arguments}</tool_call>", PAIR)
BEAM = form(
    " to={name}<|channel|>analysis <|constrain|>xml<|message|>{arguments}",
    '<rfl:parameter name="{key}">\n{value}\n</rfl:parameter>',
    "{}<|call|>",
    "<|end|><|start|>assistant",
)
REQUIRED = form(OBJECT, around="[{}]", between=", ")  # under `tool_choice: required`
CALLS = {
    "apertus2509": form('{{"{name}": {json}}}', "", "<|tools_prefix|>[{}]<|tools_suffix|>", ", "),
    "beam": BEAM,
    "cohere_command4": form(
        '{{"tool_name": "{name}", "parameters": {json}}}',
        around="<|START_ACTION|>[{}]<|END_ACTION|>",
        between=",",
    ),
    "deepseekv3": form(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{json}\n```<｜tool▁call▁end｜>",
        around=DEEPSEEK,
    ),
    "deepseekv31": form(
        "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{json}<｜tool▁call▁end｜>", around=DEEPSEEK
    ),
    "deepseekv32": invokes("｜DSML｜", "function_calls"),
    "deepseekv4": invokes("｜DSML｜", "tool_calls"),
    "deepseekv41": invokes("｜DSML｜ ", "calls"),
    "dots": form(
        '<dots_function_call><invoke name="{name}">{arguments}</invoke></dots_function_call>',
        PARAMETER,
    ),
    "gemma4": form(
        "<|tool_call>call:{name}{{{arguments}}}<tool_call|>", '{key}:<|"|>{value}<|"|>,'
    ),
    "gigachat3": form(f"<|function_call|>{OBJECT}"),
    "gigachat35": invokes("｜GCML｜", "tool_calls"),
    "glm": GLM,
    "glm45": GLM,
    "glm47": GLM47,
    "gpt-oss": form(
        "<|start|>assistant<|channel|>commentary to=functions.{name}<|constrain|>json"
        "<|message|>{json}<|call|>"
    ),
    "hermes": form(f"<tool_call>{OBJECT}</tool_call>"),
    "hunyuan": form(
        "<tool_call>{name}<tool_sep>{arguments}</tool_call>", PAIR, "<tool_calls>{}</tool_calls>"
    ),
    "inkling": form(
        '<|message_model|>{name}<|content_invoke_tool_json|>{{"name": "{name}", "args": {json}}}'
        "<|end_message|>"
    ),
    "interns1": form(f"<|action_start|> <|plugin|>\n{OBJECT}<|action_end|>"),
    "iquest_q1": form("<iquest_tool_call>{name}{arguments}</iquest_tool_call>", PAIR),
    "k2_horizon": form(
        "<ifm|tool_call>{name}\n{arguments}</ifm|tool_call>\n",
        PAIR.replace("arg_", "ifm|arg_"),
        "<ifm|tool_calls>\n{}</ifm|tool_calls>",
    ),
    "kimi_k2": form(
        "<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{json}"
        "<|tool_call_end|>",
        around="<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
    ),
    "kimi_k3": form(
        '<|open|>call tool="{name}"<|sep|>{arguments}<|close|>call<|sep|>',
        '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
        "<|open|>tools<|sep|>{}<|close|>tools<|sep|>",
    ),
    "lfm2": form(
        "{name}({arguments})", "{key}={python},", "<|tool_call_start|>[{}]<|tool_call_end|>", ", "
    ),
    "ling3": GLM47,
    "llama3": form(OBJECT, around="<|python_tag|>{}", between=";"),
    "mimo": QWEN_CODER,
    "minicpm5": form(
        '<function name="{name}">{arguments}</function>', '<param name="{key}">{value}</param>'
    ),
    "minimax-m2": form(
        '<invoke name="{name}">\n{arguments}</invoke>\n',
        PARAMETER,
        "<minimax:tool_call>\n{}</minimax:tool_call>",
    ),
    "minimax-m3": form(
        f'{MINIMAX}<invoke name="{{name}}">{{arguments}}{MINIMAX}</invoke>',
        f"{MINIMAX}<{{key}}>{{value}}{MINIMAX}</{{key}}>",
        f"{MINIMAX}<tool_call>{{}}{MINIMAX}</tool_call>",
    ),
    "mistral": lambda calls, escaped: (
        form(OBJECT, "", "[TOOL_CALLS] [{}]", ", ")
        if len(calls) % 2
        else form("[TOOL_CALLS]{name}[ARGS]{json}")
    )(calls, escaped),
    "muse": form(
        "<|start|>assistant to={name}<|message|><atem:function_calls>"
        '<atem:invoke name="{name}">{arguments}</atem:invoke></atem:function_calls><|eom|>',
        PARAMETER.replace("parameter", "atem:parameter"),
        "<|eom|>{}",
    ),
    "nanbeige": QWEN_CODER,
    "poolside_v1": GLM,
    "pythonic": form("{name}({arguments})", "{key}={python},", "[{}]", ", "),
    "qwen": QWEN,
    "qwen25": QWEN,
    "qwen3_coder": QWEN_CODER,
    "response_template": BEAM,
    "spark25": GLM47,
    "step3": form(
        '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="{name}">{arguments}'
        "</steptml:invoke><｜tool_call_end｜>",
        PARAMETER.replace("parameter", "steptml:parameter"),
        "<｜tool_calls_begin｜>{}<｜tool_calls_end｜>",
    ),
    "step3p5": QWEN_CODER,
    "trinity": QWEN,
}

# Templates of a thought and an answer. The other reasoning parsers use THINK.
THINK = "<think>{}</think>{}"
HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
THOUGHTS = {
    "apertus2509": "<|inner_prefix|>{}<|inner_suffix|>{}",
    "beam": HARMONY + "{}",
    "cohere_command4": "{}<|END_THINKING|><|START_TEXT|>{}<|END_TEXT|>",
    "gemma4": "<|channel>thought\n{}<channel|>{}",
    "gpt-oss": HARMONY + "<|channel|>final<|message|>{}",
    "inkling": "<|content_thinking|>{}<|end_message|><|message_model|><|content_text|>{}"
    "<|end_message|>",
    "k2_horizon": "<ifm|think>{}</ifm|think>{}",
    "kimi": "◁think▷{}◁/think▷{}",
    "kimi_k3": "<|open|>think<|sep|>{}<|close|>think<|sep|><|open|>response<|sep|>{}"
    "<|close|>response<|sep|>",
    "minimax-m3": "<mm:think>{}</mm:think>{}",
    "mistral": "[THINK]{}[/THINK]{}",
    "muse": " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>{}",
    "response_template": HARMONY + "{}",
}
