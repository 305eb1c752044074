"""The release. It is read from here, not from package metadata, so that a bare checkout runs too."""

VERSION = "0.4.0"
