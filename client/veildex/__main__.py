from veildex_tools.cli import main

main()
