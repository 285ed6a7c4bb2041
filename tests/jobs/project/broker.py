WHOSE = "theirs"
