from cpulaunch.cli.main import main

main()
