"""Small chat templates, each with one habit of a published family, and a way to try them."""

import transformers

from monarch_slurm.data.chat import ChatEncoder
from monarch_slurm.data.token_files import REPLY_BIT
from monarch_slurm.data.tokenizer import find_tokenizer

PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
THINKING_PROMPT = "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"


def each_message(body, prompt=PROMPT):
    return "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}" + prompt


PLAIN = each_message("{{ m.content }}</s>")
WITH_TOOLS = "{% if tools %}[tools]{{ tools | tojson }}</s>{% endif %}" + each_message(
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}</s>"
)
# Its marks take in a line break after the end token, as most published marks do.
MARKED = each_message(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + '</s>\n' }}{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}"
)
# As for models that also take images, content must be a list of parts.
PARTS_ONLY = each_message("{% for part in m.content %}{{ part.text }}{% endfor %}</s>")
# As in OLMo 3 and gpt-oss, the last reply ends with a token of its own.
OWN_LAST_END = each_message(
    "{{ m.content }}{{ '<s>' if loop.last and m.role == 'assistant' else '</s>' }}"
)
# As in GLM, a reply ends only where the next message begins.
NO_END = (
    "{% for m in messages %}{{ '<s>' if m.role == 'user' else '[assistant]' }}{{ m.content }}"
    "{% endfor %}" + PROMPT
)
# As in OLMo 3 Think, the prompt opens the reasoning block.
OPENS_REASONING = each_message("{{ m.content }}</s>", THINKING_PROMPT)
# As in Qwen3, only the last reply keeps its reasoning.
LAST_REASONING = each_message(
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}</s>"
)
# As in DeepSeek-R1, the prompt opens the reasoning block, and no reply keeps its reasoning.
STRIPS_REASONING = each_message("{{ m.content.split('</think>')[-1] }}</s>", THINKING_PROMPT)


class Trial:
    """One template on one tokenizer, both in our encoder and in transformers."""

    def __init__(self, folder, template):
        self._encoder = ChatEncoder(find_tokenizer("data.tokenizer", folder, template))
        self.theirs = transformers.AutoTokenizer.from_pretrained(folder)
        self.theirs.chat_template = template

    def samples(self, record):
        return self._encoder.encode(record, None)

    def ids(self, record):
        return [(sample % REPLY_BIT).tolist() for sample in self.samples(record)]

    def learned(self, record):
        counted = [sample[sample >= REPLY_BIT] - REPLY_BIT for sample in self.samples(record)]
        return [self.theirs.decode(ids) for ids in counted]

    def their_ids(self, messages, **options):
        return self.theirs.apply_chat_template(messages, **options)["input_ids"]


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    calls = [{"type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def tool(name, *parameters):
    properties = {parameter: {"type": "string"} for parameter in parameters}
    function = {"name": name, "parameters": {"type": "object", "properties": properties}}
    return {"type": "function", "function": function}
