"""What a reader does, and what happens to the server meanwhile."""

from playwright.sync_api import expect

PANELS = "score", "choose", "generate"


def submit(page, name, text):
    """Fills a panel's first field, and returns its section."""
    page.locator(f"#{name} textarea").first.fill(text)
    page.keyboard.press("Control+Enter")
    section = page.locator(f"section:has(#{name})")
    # This looks at each frame, where `expect` waits longer and longer.
    page.wait_for_function(
        "status => status.textContent !== 'Working…'",
        arg=section.locator(".status").element_handle(),
    )
    return section


def copied(section):
    section.get_by_role("button", name="Copy as curl").click()
    expect(section.get_by_text("Copied.")).to_be_visible()
    return section.page.evaluate("navigator.clipboard.readText()")


def send_calls(page, address, pattern="**/*"):
    """To the page, this is a restart on the same port."""

    def send(route):
        path = route.request.url.split("/", 3)[3]
        route.continue_(url=f"http://{address}/{path}")

    page.route(pattern, send)
