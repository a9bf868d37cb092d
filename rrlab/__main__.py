from rrlab.cli import main

main()
