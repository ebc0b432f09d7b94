"""Chat templates that write tool calls as published models' do."""

_TEMPLATE = """{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}CALL{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
OBJECT = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
HERMES = f"<tool_call>\n{OBJECT.replace('KEY', 'arguments')}\n</tool_call>"


def tool_template(call):
    return _TEMPLATE.replace("CALL", call)
