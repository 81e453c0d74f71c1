"""Works out what each expression in the project may stand for, also in lines that no run reached."""
