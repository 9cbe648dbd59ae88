"""Modules that earlier Pythons had, and that old packages still import."""

# What to install for a module that its users do not declare, because it once came with Python or with every venv.
_REQUIREMENT_FOR_MODULE = {
    "audioop": "audioop-lts",
    "cgi": "legacy-cgi",
    "distutils": "setuptools",
    "pkg_resources": "setuptools<81",
}
# Python 3.12 and 3.13 removed these from the standard library (PEP 594 and PEP 632).
REMOVED_FROM_PYTHON = frozenset(
    """aifc asynchat asyncore audioop cgi cgitb chunk crypt distutils imghdr imp lib2to3 mailcap nntplib pipes smtpd
    sndhdr sunau telnetlib uu xdrlib""".split()
)
ONLY_IN_PYTHON_2 = frozenset(
    """__builtin__ BaseHTTPServer commands ConfigParser Cookie cookielib copy_reg cPickle cStringIO exceptions
    HTMLParser httplib Queue SocketServer StringIO thread Tkinter urllib2 urlparse UserDict xmlrpclib""".split()
)


def requirement_for(module: str, line: str) -> str | None:
    """Return what to install for an undeclared module, so that the line that imports it works."""
    # pkg_resources lost its own copy of packaging in setuptools 70, long before it was removed itself.
    if module == "pkg_resources" and "packaging" in line:
        return "setuptools<70"
    return _REQUIREMENT_FOR_MODULE.get(module)
