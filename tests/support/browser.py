import html
import json
import os
import re
import subprocess
import tempfile

from support.helpers import require_program

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def render_page(url, *flags):
    """Return the page's HTML after headless Chromium has run its scripts."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            require_program("chromium"),
            *FLAGS,
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            f"--user-data-dir={profile}",
        ]
        command += [
            "--window-size=1600,900",
            "--virtual-time-budget=30000",
            "--dump-dom",
            *flags,
            url,
        ]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=180, check=True
        ).stdout


_MEASURE = """<script>onload = () => { document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const getOverflow = element => element.scrollWidth - element.clientWidth;
    const tables = [...page.querySelectorAll(".scroll")].map(getOverflow);
    return {page: getOverflow(page.documentElement), tables: Math.max(...tables)};
})) }</script>"""


def measure_overflow(file, *widths):
    """Return the horizontal overflow in pixels of the page and its widest table, at each width.

    Frames give the widths, since a window cannot be as narrow as a phone.
    """
    page = html.escape(file.read_text())
    frames = "".join(f'<iframe width="{width}" srcdoc="{page}"></iframe>' for width in widths)
    (framed := file.with_name("framed.html")).write_text(f"<meta charset=utf-8>{_MEASURE}{frames}")
    return json.loads(re.search(r"<body>(.*?)\s*</body>", render_page(framed.as_uri()), re.S)[1])


def print_to_text(file):
    """Return the text and page size of `file` printed as a PDF."""
    pdf = file.with_suffix(".pdf")
    render_page(file.as_uri(), f"--print-to-pdf={pdf}", "--no-pdf-header-footer")
    text, metadata = (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout
        for command in (
            [require_program("pdftotext"), "-layout", pdf, "-"],
            [require_program("pdfinfo"), pdf],
        )
    )
    return text, re.search(r"Page size:\s*(.*)", metadata)[1]
