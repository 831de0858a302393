"""Every use of Django's private API, and every patch. The rest gets plain, typed values from here."""
