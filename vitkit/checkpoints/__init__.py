"""Models on disk and on the Hub: other libraries' formats, cards, safe writing and publishing."""
