"""What browsers and robots send."""

VISITORS = f'visitors.secret = "{"s" * 32}"\n'
BROWSER = {
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64; rv:133.0) Gecko/20100101 Firefox/133.0",
}
SEARCH_CRAWLER = BROWSER | {"User-Agent": "Mozilla/5.0 (compatible; Googlebot/2.1)"}


def cookie_from(response):
    """The headers with which the browser comes back."""
    return BROWSER | {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}
