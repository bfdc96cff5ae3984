"""Writes WARC files by the standard's text, with none of the code that reads them."""

import gzip
import random

NOUNS = "harbour garden market river school library bridge kitchen village station museum forest".split()  # noqa: SIM905
VERBS = "painted visited described remembered repaired photographed admired measured".split()  # noqa: SIM905
PEOPLE = "neighbours children travellers teachers farmers students sailors musicians".split()  # noqa: SIM905


def record(kind, url, block, content_type="application/http; msgtype=response", **headers):
    fields = {"WARC-Type": kind, "WARC-Target-URI": url, "WARC-Date": "2024-05-01T10:00:00Z"}
    fields |= {name.replace("_", "-"): value for name, value in headers.items()}
    fields |= {"Content-Type": content_type, "Content-Length": len(block)}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"WARC/1.0\r\n{head}\r\n".encode() + block + b"\r\n\r\n"


def http(body, *headers, status="200 OK", kind="text/html"):
    lines = [f"HTTP/1.1 {status}", *[f"Content-Type: {kind}"] * bool(kind), *headers, "", ""]
    return "\r\n".join(lines).encode() + (body.encode() if isinstance(body, str) else body)


def response(url, body, *headers, **keys):
    return record("response", url, http(body, *headers, **keys))


def page(text, head=""):
    paragraphs = "".join(f"<p>{paragraph}</p>\n" for paragraph in text.split("\n\n"))
    return (
        f"<!DOCTYPE html>\n<html><head>{head}<title>Title</title><script>var a = 1;</script></head>\n<body>"
        f"<nav><a href='/'>Home</a></nav>\n<main>{paragraphs}</main><footer>Imprint</footer></body></html>"
    )


def packed(records):
    """A gzip member for each record, as crawlers write them."""
    return b"".join(gzip.compress(each, mtime=0) for each in records)


def crawl(texts, site="example.org"):
    return [response(f"https://{site}/{at}", page(text)) for at, text in enumerate(texts)]


def article(seed):
    """Model-written sentences, in seeded variations."""
    rng = random.Random(seed)
    nouns, verbs, people = (rng.sample(words, 6) for words in (NOUNS, VERBS, PEOPLE))
    frames = [
        "Last spring the {} {} an old {} that stands near their home.",
        "Several {} have {} this quiet {} with great care.",
        "When the rain stopped, two {} {} another {} and went away.",
        "Nobody knows why {} once {} every {} in town.",
        "It was good to hear that young {} {} our {} again.",
        "Most of these {} later {} one {} by themselves.",
    ]
    return "\n\n".join(
        frame.format(*words) for frame, *words in zip(frames, people, verbs, nouns, strict=True)
    )
