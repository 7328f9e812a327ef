from stagecast.cli.arguments import main

main()
