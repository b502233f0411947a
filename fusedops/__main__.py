from fusedops.cli.main import main

raise SystemExit(main())
