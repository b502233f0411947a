"""Every private name of another library's that we use or patch. The lint rules allow them nowhere else.

Each is there in every torch from 2.10 to 2.16, unless its comment gives other releases.
"""
