module sample

go 1.19

require jobyard v0.0.0

replace jobyard => ../../../clients/go
