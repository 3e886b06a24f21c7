//go:build !cgo_app

package main

import "syscall"

const callsFromC = false

func open(path string) {
	_, _ = syscall.Open(path, syscall.O_RDONLY, 0)
}
