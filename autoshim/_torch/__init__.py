"""Every private torch API that autoshim uses, by subject. A new torch release can break this package and no other."""
