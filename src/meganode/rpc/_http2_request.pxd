from meganode.rpc._http cimport HttpSession, Request


cdef Request new_http2_request(HttpSession connection)
