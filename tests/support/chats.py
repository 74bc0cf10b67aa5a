"""Small chat templates with the constructs of published ones, and a conversation for them."""

import json

FOR_STRINGS = """\
{%- set seen = namespace(asked=-1) %}
{%- for m in messages[::-1] %}
    {%- if m.role == 'user' %}{% set seen.asked = loop.revindex0 %}{% break %}{% endif %}
{%- endfor %}
{{- bos_token }}
{%- if tools is not none %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
    {%- if m.role == 'note' %}{% continue %}{% endif %}
    {{- '[' + m.role + ']' }}
    {%- if m.reasoning_content is defined and loop.index0 > seen.asked %}
        {{- '(' + m.reasoning_content + ')' }}
    {%- endif %}
    {%- generation %}{{ m.content }}{% endgeneration %}
    {%- if 'tool_calls' in m %}
        {%- for call in m.tool_calls %}
            {%- for name, value in call.function.arguments | items %}
                {{- call.function.name }}:{{ name }}={{ value }}
            {%- endfor %}
        {%- endfor %}
    {%- endif %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{{ '()' if enable_thinking is false }}{% endif %}
"""
FOR_LISTS = """\
{%- macro spelt(content) %}
    {%- if content is string %}{{ content | trim }}{% else %}
        {%- for part in content %}
            {{- '(' ~ part.thinking ~ ')' if part.type == 'thinking' else part.text | trim }};
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{{ bos_token }}{{ strftime_now('%Y') }}
  {% for tool in tools or [] %}
{{ tool | tojson(false, 1, sort_keys=true) }}{{ dict.fromkeys(tool) | tojson(separators=',:') }}
  {% endfor %}
{% for m in messages %}
  {% if m.role not in ('system', 'user', 'assistant', 'tool') %}
    {{ raise_exception('No such role: ' + m.role) }}
  {% endif %}
[{{ m.role }}]{{ m.thinking }}{{ m.content if m.role == 'tool' else spelt(m.content) }}
{% endfor %}
{{ '[assistant]' if add_generation_prompt }}
"""
THINKS = """\
{%- set asked = messages | map(attribute='role') | list | reverse | list %}
{%- for m in messages %}
    {{- '[' + m.role + ']' }}
    {%- if m.role == 'assistant' and 'user' not in asked[:loop.revindex0] %}
        {{- '<think>' ~ m.reasoning_content ~ '</think>' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}{{ call.function.name ~ call.function.arguments }}{% endfor %}
    {{- eos_token + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]<think>{% endif %}
"""

# It has branches for four roles, writes arguments through tojson, and an empty list as tags.
TAGGED = """\
{%- if tools is not none %}<tools>{{ tools | tojson }}{% endif %}
{%- for m in messages %}
    {%- if m.role in ('system', 'user', 'tool') %}[{{ m.role }}]{{ m.content + eos_token }}
    {%- elif m.role == 'assistant' %}[assistant]{{ '' + m.content }}
        {%- if 'tool_calls' in m %}<calls>
            {%- for call in m.tool_calls %}
                {{- call.function.name }}{{ call.function.arguments | tojson }}
            {%- endfor %}</calls>
        {%- endif %}
        {{- eos_token }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}
"""
# As a vision model's, it finds nothing in a string.
FOR_PARTS_ONLY = """\
{%- for m in messages %}[{{ m.role }}]{{ ':' if m.content[0].type == 'image' }}
    {%- for part in m.content %}{{ part.text if part.type == 'text' }}{% endfor %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}
"""
# It writes calls only where the content is null, and their arguments only if they are text.
FOR_NULLS = """\
{%- for m in messages %}[{{ m.role }}]
    {%- if m.content is none %}
        {%- for call in m.tool_calls %}
            {{- call.type + ':' + call.function.name + call.function.arguments }}
        {%- endfor %}
    {%- else %}{{ m.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}
"""

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "<é>"}}]
ASKED = {"role": "user", "content": " Sail? "}
RESULT = {"role": "tool", "content": "High"}


def called(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [call]}


def typed(role, *texts):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


def write_files(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
