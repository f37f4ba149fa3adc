"""Recognizes the labels with which generators and editors declare their use of AI."""

import re

# IPTC's digital source types for generative AI, which C2PA also uses.
AI_SOURCE_TYPES = r"[Tt]rainedAlgorithmic(?:Media|Data)|compositeSynthetic"
# In XMP, a value is an attribute, an element's text, or an item of a nested container.
XMP_VALUE_START = r"""(?:\s*+=\s*+["']|(?:\s[^<>]{0,200})?>\s*+(?:<rdf:[^<>]{1,80}>\s*+){0,2})"""
IPTC_PATTERN = re.compile(
    rf"igitalSourceType[^<]{{0,100}}?(?:{AI_SOURCE_TYPES})|"
    rf"igitalSourceType{XMP_VALUE_START}[^<]{{0,80}}?(?:{AI_SOURCE_TYPES})|"
    rf""":AISystemUsed{XMP_VALUE_START}\s*+[^\s"'<]""".encode()
)
# GB 45438-2025 stores JSON, which XML may escape. Its labels mean certain, possible and suspected.
TC260_LABEL_PATTERN = re.compile(rb"""Label(?:&quot;|&#34;|[\\"'\s:=>]){1,16}[123]\b""")
AUTOMATIC1111_PATTERN = rb"Steps: \d+, (?:Sampler|CFG scale): "
# The generation settings that Stable Diffusion front ends save, by the key of their text.
GENERATOR_PATTERNS = {
    "parameters": AUTOMATIC1111_PATTERN + rb'|"(?:sui_image_params|sampler|sampler_name)":',
    "UserComment": AUTOMATIC1111_PATTERN + rb'|"sui_image_params":',
    "prompt": rb'"class_type": ?"[^"]{0,40}Sampler',  # ComfyUI, whose graphs need not generate.
    "invokeai_metadata": rb'"generation_mode":',
}


def has_ai_label(key: str, text: bytes) -> bool:
    """Whether the metadata block `text`, stored under `key`, declares AI generation or editing."""
    is_tc260 = (key == "AIGC" or b"AIGC" in text) and b"ContentProducer" in text
    return bool(
        (key == "xmp" and IPTC_PATTERN.search(text))
        or (is_tc260 and TC260_LABEL_PATTERN.search(text))
        or (key in GENERATOR_PATTERNS and re.search(GENERATOR_PATTERNS[key], text))
    )
