def holders_in_words(use):
    return ""
