"""Writes WARC files by the standard's text, with none of the code that reads them."""

import gzip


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
