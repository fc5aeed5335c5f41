from veildex.cli import main

main()
