module jobyard

go 1.19
